"""Runs other programs as services."""
