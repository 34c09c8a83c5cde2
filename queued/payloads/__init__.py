"""Encodes, checks, filters and edits the JSON documents of tasks."""
