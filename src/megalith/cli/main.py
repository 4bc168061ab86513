"""The command group: finds subcommands without importing them, and reports users' mistakes."""

import gc
import importlib
import logging
from contextlib import suppress
from typing import Any

import click

from megalith.cli.terminal import visible

# Each subcommand's module, which defines `command`, and its summary. With the summaries here, `--help` imports none.
_COMMANDS = {
    "tokenizer": ("megalith.cli.tokenizer", "Train a tokenizer, or try one on some text."),
    "preprocess": ("megalith.cli.preprocess", "Turn text into a .bin/.idx dataset."),
    "data": ("megalith.cli.data", "Inspect, verify, merge and convert datasets, or show a batch."),
    "check": ("megalith.cli.check", "Find a run's mistakes and describe it, without a GPU."),
    "plan": ("megalith.cli.plan", "List the parallel layouts that fit some GPUs."),
    "doctor": ("megalith.cli.doctor", "Check the cards, the compiler, the ranks' links and a shared folder."),
    "train": ("megalith.cli.train", "Train a model."),
    "report": ("megalith.cli.report", "Write one HTML page of runs' curves."),
    "test": ("megalith.cli.test", "Run a model on data, and score it."),
    "predict": ("megalith.cli.predict", "Generate, chat, classify, tag or answer with a trained model."),
    "convert": ("megalith.cli.convert", "Bring a checkpoint in, or take a model out."),
    "eval": ("megalith.eval.cli", "Score a file of predictions."),
    "explain": ("megalith.cli.explain", "Say what a NeMo key, Megatron flag or native field does."),
    "migrate": ("megalith.cli.migrate", "Print NeMo or Megatron settings in the native format."),
}


class _UserError(click.ClickException):
    """A user's mistake, which is printed as one message without a traceback."""

    exit_code = 2

    def format_message(self) -> str:
        return visible(self.message)


class _StderrHandler(logging.Handler):
    """Logs to standard error, which it looks up for each record, since a live progress line replaces the stream."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        """Prints a record on standard error. Each warning is printed only once."""
        if record.levelno == logging.WARNING:
            if record.getMessage() in self._warned:  # Data that is opened twice warns twice.
                return
            self._warned.add(record.getMessage())
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        with suppress(OSError):  # A run must go on after its terminal has been closed.
            click.echo(prefix + visible(record.getMessage()), err=True)


class _LazyGroup(click.Group):
    """Imports a subcommand only when it is run, and gives users' mistakes the exit status 2."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return importlib.import_module(_COMMANDS[cmd_name][0]).command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        """Runs the subcommand, and turns a user's mistake or an OSError into a message without a traceback."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has left.
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise _UserError(f"{where}{error.strerror or error}") from error
        except Exception as error:
            # The libraries share no base class, so each marks its own error type.
            if getattr(error, "is_user_error", False):
                raise _UserError(str(error)) from error
            raise


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="megalith")
def main() -> None:
    """Pretrain, fine-tune and score BERT, GPT and T5, Megatron style, on plain PyTorch."""
    logger = logging.getLogger("megalith")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    # Importing torch would spend a second on full garbage collections. Young objects are collected as often as before.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
