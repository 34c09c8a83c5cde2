"""Keeping results, and showing them as tables and a chart."""
