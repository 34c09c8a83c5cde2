"""Keeps the queue in MySQL or MariaDB."""
