"""Keeps the queue in a SQLite file."""
