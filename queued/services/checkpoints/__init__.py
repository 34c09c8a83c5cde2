"""Gives a service checkpoints, waits, calls and undos. Other tasks never load this."""
