"""Runs services in a child process, and defines how the processor talks to that process."""
