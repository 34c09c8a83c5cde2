"""Reads and validates the settings."""

from queued.config.loading import load_config
from queued.config.settings import Config

__all__ = ["Config", "load_config"]
