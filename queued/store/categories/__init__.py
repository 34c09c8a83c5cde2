"""Stores which processor runs each category, and why a category cannot run."""
