"""Keeps the control codes in users' text from acting on a terminal."""

import re
import sys

import click

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def visible(text: str) -> str:
    """Spells out each control code but a tab or a line feed. JSON stays JSON, with the same meaning."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def echo_text(text: str) -> None:
    """For a result that is users' text: a pipe or a file gets it exactly."""
    # Else click would drop colour codes.
    click.echo(visible(text) if sys.stdout.isatty() else text, color=True)
