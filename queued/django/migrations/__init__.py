"""Declares the model of the permission. `tables.py` creates the tables of the queue."""
