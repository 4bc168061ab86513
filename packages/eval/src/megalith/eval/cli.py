"""The command behind `megalith eval` and `python -m megalith.eval`."""

import json
import re
import sys
from contextlib import suppress
from typing import Any

import click
from click.core import ParameterSource

from megalith.eval._common.errors import printable
from megalith.eval.errors import EvalError
from megalith.eval.examples.empty_rows import EMPTY_ROWS
from megalith.eval.examples.pairing import PAIR_BY
from megalith.eval.files.fields import USUAL_NAMES
from megalith.eval.files.records import FORMATS
from megalith.eval.metrics.classification import AVERAGES
from megalith.eval.metrics.normalization import NORMALIZERS
from megalith.eval.metrics.squad import SQUAD_VERSIONS
from megalith.eval.report.rendering import render
from megalith.eval.report.scoring import DEFAULT_RESAMPLES, score_file
from megalith.eval.scorer import METRICS, SETTINGS, Scorer

_METRIC_OPTIONS = tuple(dict.fromkeys(setting for settings in SETTINGS.values() for setting in settings))
# `megalith test` prints an embedding model's correlations under these names.
_SHORT_NAMES = {"pearson": "pearson_corr_coef", "spearman": "spearman_corr_coef"}
_FILE = click.Path(allow_dash=True, readable=False)  # The library checks the files itself.


class _UserError(click.ClickException):
    """A user's mistake, which click prints without a traceback."""

    exit_code = 2


def _flag(setting: str) -> str:
    """Returns the command-line flag for a Python argument's name."""
    return "--" + setting.replace("_", "-")


def _split_labels(_context: click.Context, _option: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else [label.strip() for label in text.split(",")]


@click.command("eval", context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("predictions", type=_FILE)
@click.option("--references", type=_FILE, metavar="FILE", help="The answers, if PREDICTIONS has no labels.")
@click.option(
    "--metric",
    type=click.Choice((*METRICS, *_SHORT_NAMES)),
    default="squad",
    metavar="NAME",
    help=", ".join(METRICS) + ".",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
@click.option(
    "--language",
    type=click.Choice(list(NORMALIZERS)),
    help="squad: how to normalise. By default as SQuAD does, but by character in scripts without spaces.",
)
@click.option(
    "--squad-version",
    type=click.Choice(SQUAD_VERSIONS),
    default="2.0",
    help="squad: whose rules apply to empty answers; 2.0 by default.",
)
@click.option(
    "--no-answer-scores",
    type=_FILE,
    metavar="FILE",
    help="squad: a JSON object of ids and no-answer scores, to find the best threshold.",
)
@click.option(
    "--average",
    type=click.Choice(AVERAGES),
    help="How classes combine: by default micro for accuracy and f1, and macro for average_precision.",
)
@click.option("--num-classes", type=int, metavar="N", help="Classification: labels are 0 to N-1.")
@click.option("--class-labels", metavar="A,B,...", callback=_split_labels, help="Classification: the labels.")
@click.option("--labels-are-strings", is_flag=True, help="Classification: labels are names, not integers.")
@click.option("--positive-class", metavar="LABEL", help="binary_f1: the class to score; 1 by default.")
@click.option(
    "--label-separator",
    metavar="TEXT",
    help="What stands between a row's labels, if it has several in one text.",
)
@click.option("--per-class", is_flag=True, help="Add each class's precision, recall, F1 and support.")
@click.option("--format", type=click.Choice(FORMATS), help="The format of the predictions.")
@click.option("--references-format", type=click.Choice(FORMATS), help="The format of the references.")
@click.option("--pred-field", metavar="NAME", help="The field or column with the prediction.")
@click.option("--label-field", metavar="NAME", help="The field or column with the references.")
@click.option("--id-field", metavar="NAME", help="The field or column that pairs rows of two files.")
@click.option("--input-field", metavar="NAME", help="The field or column with an example's input.")
@click.option(
    "--pair-by", type=click.Choice(PAIR_BY), help="How to pair the rows of two files, if that is unclear."
)
@click.option(
    "--empty-rows",
    type=click.Choice(EMPTY_ROWS),
    help="Whether rows with no prediction and no label are examples, if that is unclear.",
)
@click.option("--worst", type=click.IntRange(1), metavar="N", help="Show the N worst examples.")
@click.option("--per-example", type=_FILE, metavar="FILE", help="Write every example's scores as JSON Lines.")
@click.option(
    "--bootstrap",
    type=click.IntRange(1),
    metavar="N",
    help=f"Add 95% intervals from N resamples; {DEFAULT_RESAMPLES} is usual.",
)
@click.option("--compare", type=_FILE, metavar="FILE", help="Test against another system's predictions.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Seeds the resampling.")
@click.pass_context
def command(context: click.Context, metric: str, as_json: bool, **options: Any) -> None:
    """Score a file of predictions, by default with SQuAD's exact match and F1.

    PREDICTIONS is JSON Lines, JSON, CSV, TSV, Parquet or plain text, or - for standard input. Two files are
    paired by their ids or inputs if both have them, and otherwise row by row.

    \b
      megalith eval predictions.jsonl      # lines of {"pred": ..., "label": ...}
      megalith eval predictions.json --references dev-v2.0.json
      megalith eval output.txt --references target.txt --worst 10
      megalith eval new.jsonl --compare old.jsonl --metric exact_string_match
    """
    metric = _SHORT_NAMES.get(metric, metric)
    given = {name for name in options if context.get_parameter_source(name) is not ParameterSource.DEFAULT}
    for setting in _METRIC_OPTIONS:
        if setting in given and setting not in SETTINGS[metric]:
            users = ", ".join(name for name in METRICS if setting in SETTINGS[name])
            raise _UserError(f"{_flag(setting)} has no meaning for --metric {metric}; it is for {users}")
    for option, needs in (
        ("seed", ("bootstrap", "compare")),
        ("references_format", ("references",)),
        ("pair_by", ("references", "compare")),
    ):
        if option in given and given.isdisjoint(needs):
            raise _UserError(f"{_flag(option)} has no effect without {' or '.join(map(_flag, needs))}")

    settings = {setting: options.pop(setting) for setting in _METRIC_OPTIONS}
    fields = {role: name for role in USUAL_NAMES if (name := options.pop(f"{role}_field")) is not None}
    try:
        scorer = Scorer(metric, **settings)
        report = score_file(scorer=scorer, fields=fields, **options)
    except EvalError as error:
        # The library's messages name arguments, which are flags here.
        message = re.sub(
            r"(?<= )(num_classes|class_labels|labels_are_strings|positive_class|squad_version)\b",
            _as_flag,
            f" {error}",
        )
        raise _UserError(message[1:]) from error
    except OSError as error:
        # Errors in reading are EvalErrors, so this one is about the only file that is written.
        output = printable(str(options["per_example"]))
        raise _UserError(f"--per-example {output} cannot be written: {error.strerror}") from error
    try:
        click.echo(json.dumps(report, indent=2) if as_json else render(report, scorer.keys))
    except BrokenPipeError:
        raise  # click ends quietly when a reader such as `head` has left.
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # Otherwise Python tries the buffer again as it exits, and fail with status 120.
        raise _UserError(f"standard output cannot be written: {error.strerror}") from error


def _as_flag(match: re.Match[str]) -> str:
    return _flag(match[0])
