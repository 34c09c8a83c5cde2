"""Defines what operators are told about a queue, and puts it into words. Nothing here does I/O."""
