"""Keeps the control codes in users' text from acting on a terminal."""

import re
import sys

import click

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def visible(text: str) -> str:
    """Returns the text with each control code escaped, but for tabs and line feeds. JSON keeps its meaning."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def echo_text(text: str) -> None:
    """Prints a result that is the user's text. Its control codes are escaped for a terminal, and kept for a pipe."""
    # Without color=True, click would drop colour codes.
    click.echo(visible(text) if sys.stdout.isatty() else text, color=True)
