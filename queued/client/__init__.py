"""Provides `Queue` and `AsyncQueue`, which add, inspect, retry, cancel and pause tasks."""
