"""Creates and upgrades the tables of `tables.py`, in the SQL of each database.

Migration 0001 creates the tables of release 0.1.0, and 0002 adds those of 0.2.0. What they produce
never changes. New steps go into `format_0003`.
"""
