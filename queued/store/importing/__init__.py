"""Copies the unfinished tasks of another queue's table, for `queue db import`."""
