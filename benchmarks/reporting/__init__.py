"""Keeping results, and showing them in the terminal, the manual and a chart."""
