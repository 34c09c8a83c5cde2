"""The `queue` command. Only click is imported up front, so that `--help` is instant."""

from queued.cli.root import main

__all__ = ["main"]
