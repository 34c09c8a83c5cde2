"""Defines the tables, in the SQL of each database.

Migration 0001 creates the released tables, through Alembic. Migration 0002 only adds to them, in
steps that are safe while the tables are in use.
"""
