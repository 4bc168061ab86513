"""Paths and helpers that tests of every package share."""

import functools
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from megalith.cli import main

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"


def golden(name):
    """The parsed JSON file of that name under tests/fixtures."""
    return json.loads((FIXTURES / name).read_text(encoding="utf-8"))


def shared(relative):
    """A file that is kept beside the checkout; skips the test where it is absent."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"../shared/{relative} is absent")
    return path


@functools.cache
def _hub_problem(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except Exception as error:
        return type(error).__name__
    return None


def hub(name):
    """The name of a Hugging Face model; skips the test where it cannot be had."""
    if problem := _hub_problem(name):
        pytest.skip(f"{name} cannot be downloaded ({problem})")
    return name


def megalith(*arguments, stdin=None):
    """Runs the command in this process. The result has exit_code, stdout and stderr."""
    return CliRunner().invoke(main, [str(a) for a in arguments], input=stdin, catch_exceptions=False)
