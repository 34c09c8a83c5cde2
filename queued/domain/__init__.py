"""Defines tasks, their states and the decisions about them. Nothing here does I/O."""
