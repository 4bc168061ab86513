"""The `megalith` command."""

from megalith.cli.main import main

__all__ = ["main"]
