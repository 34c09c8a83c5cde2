"""Keeps the queue in PostgreSQL."""
