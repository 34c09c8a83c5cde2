"""Holds all of queued's SQL. Only `backends` and `migrations` know which database it is for."""
