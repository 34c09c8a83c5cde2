"""Gives a service checkpoints, sleeps and waits. A task that uses none never loads this."""
