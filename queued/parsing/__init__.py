"""Reads the times, cron lines, hours, patterns and paths that people write."""
