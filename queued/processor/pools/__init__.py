"""Manages the worker processes from the processor's main thread."""
