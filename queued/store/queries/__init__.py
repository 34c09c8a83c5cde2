"""Reads tasks and reports on them, without changing anything."""
