"""Fits the daemon into a deployment: its lock, its release, reloads and systemd."""
