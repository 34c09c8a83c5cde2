"""Reads a CSV or JSON file of payloads, in constant memory."""
