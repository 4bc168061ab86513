"""Runs the command as `python -m megalith.eval`."""

import logging

from megalith.eval.cli import command

if __name__ == "__main__":
    logging.basicConfig(format="Warning: %(message)s")
    command()
