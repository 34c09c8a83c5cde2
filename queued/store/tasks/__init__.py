"""Adds, changes and deletes tasks."""
