"""Holds `manage.py queue`."""
