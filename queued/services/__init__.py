"""Declares services, finds them, and runs one phase of a task with them."""
