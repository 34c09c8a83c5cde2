"""Shares a transaction with code that is not ours: an application or a service."""
