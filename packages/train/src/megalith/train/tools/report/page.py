"""Lays the charts and tables out as one page that needs no other file, and runs no script."""

import base64
import json
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

import numpy as np

from megalith.train.tools.report import charts
from megalith.train.tools.report.history import BUSIEST_EXPERT, History, relative_loads, runs_in

_TITLES = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_second": "Tokens per second",
    "mfu": "Model FLOPs utilisation",
    "loss_scale": "Loss scale",
    "batch_size": "Batch size",
    BUSIEST_EXPERT: "Busiest expert's load, × an even share",
}
_FROM_ZERO = ("lr", "tokens_per_second", "mfu", "batch_size", BUSIEST_EXPERT)
_ABSENT = "–"

_HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 1500px;
       margin: 0 auto; padding: 0 20px 40px; }
nav { position: sticky; top: 0; background: #fff; padding: 10px 0; border-bottom: 1px solid #ddd;
      display: flex; flex-wrap: wrap; gap: 4px 22px; overflow-wrap: anywhere; }
i { display: inline-block; width: 18px; height: 5px; margin-right: 7px; vertical-align: middle;
    print-color-adjust: exact; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: 22px; }
.scroll { overflow-x: auto; }
figure { margin: 0; break-inside: avoid; }
figcaption { font-weight: 600; overflow-wrap: anywhere; }
img { width: 100%; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: 4px 26px 4px 0; border-bottom: 1px solid #e6e6e6; vertical-align: top; }
tbody th { font-weight: 400; color: #555; }
summary { cursor: pointer; margin-top: 16px; }
</style>"""


def render(runs: Sequence[Path]) -> str:
    """Returns the HTML page that compares these runs."""
    histories = [History(run) for run in dict.fromkeys(one for run in runs for one in runs_in(run))]
    names = _short_names([history.folder for history in histories])
    by_colour = dict(zip(charts.colours(len(histories)), histories, strict=True))
    labels = [
        f'<i style="background:{c}"></i>{escape(name)}' for c, name in zip(by_colour, names, strict=True)
    ]
    figures = [*_curves(by_colour), *_load_maps(histories, labels)]
    return "\n".join(
        [
            _HEAD,
            f"<title>{escape(', '.join(names))} · Megalith report</title>",
            "<h1>Megalith report</h1>",
            f"<nav>{''.join(f'<span>{label}</span>' for label in labels)}</nav>",
            "<h2>Results</h2>",
            _table(labels, _results(histories)),
            "<h2>Curves</h2>",
            f'<div class="charts">{"".join(figures)}</div>',
            *_settings(histories, labels),
            "</html>\n",
        ]
    )


def _short_names(folders: list[Path]) -> list[str]:
    """Returns each folder's path without the start that all of them share."""
    paths = [Path(os.path.normpath(folder.absolute())) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _logged(histories: Iterable[History], *prefixes: str) -> list[str]:
    """Returns the metrics with these prefixes, without those that repeat another's values under a longer name."""
    histories = list(histories)
    distinct: list[str] = []
    for name in dict.fromkeys(name for history in histories for name in history.series):
        repeats = (all(h.series.get(name) == h.series.get(other) for h in histories) for other in distinct)
        if name.startswith(prefixes) and not any(name.count("_") > 1 and same for same in repeats):
            distinct.append(name)
    return distinct


def _curves(runs: dict[str, History]) -> Iterator[str]:
    """Yields a figure for each metric. `runs` is keyed by colour."""
    skipped = {colour: history.skipped_steps for colour, history in runs.items()}
    titles = {"loss": "Training loss" + " (× marks a skipped step)" * any(skipped.values())}
    titles |= {name: name for name in _logged(runs.values(), "val_", "validation_")} | _TITLES
    for name, title in titles.items():
        if lines := {
            colour: history.series[name] for colour, history in runs.items() if name in history.series
        }:
            marks = skipped if name == "loss" else None
            yield _figure(
                escape(title), charts.line_chart(lines, from_zero=name in _FROM_ZERO, marks=marks), name
            )


def _load_maps(histories: list[History], labels: list[str]) -> Iterator[str]:
    """Yields a heat map of the experts' recent load for each run that has experts."""
    for history, label in zip(histories, labels, strict=True):
        if history.loads:
            chart = charts.load_map(relative_loads(np.sum(history.loads, axis=0)))
            yield _figure(f"{label}: expert load in the last {len(history.loads)} rows", chart, "expert_load")


def _figure(caption: str, svg: bytes, name: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<figure><figcaption>{caption}</figcaption><img alt="Chart of {escape(name)}" src="{source}"></figure>\n'


def _results(histories: list[History]) -> dict[str, list[str]]:
    """Returns the rows of the results table, each with a cell for each run."""

    def last(history: History, name: str) -> str:
        return f"{history.series[name].values[-1]:.5g}" if name in history.series else _ABSENT

    def lowest(history: History) -> str:
        """Returns a run's lowest validation loss with its step, as text."""
        series = history.series.get("val_loss")
        return (
            "{:.5g} at step {:,.0f}".format(*min(zip(series.values, series.steps, strict=True)))
            if series
            else _ABSENT
        )

    def speed(history: History) -> str:
        series = history.series.get("tokens_per_second")
        return f"{statistics.median(series.values):,.0f}" if series else _ABSENT

    names = ["loss", *_logged(histories, "val_", "validation_"), *_logged(histories, "test_")]
    rows = {
        "Steps": [f"{history.last_step:,}" for history in histories],
        "Skipped steps": [f"{len(history.skipped_steps):,}" for history in histories],
        "Samples": [f"{history.samples:,}" for history in histories],
        "Median tokens per second": [speed(history) for history in histories],
        **{f"Last {name}": [last(history, name) for history in histories] for name in names},
        "Lowest val_loss": [lowest(history) for history in histories],
    }
    return {name: cells for name, cells in rows.items() if set(cells) != {_ABSENT}}


def _settings(histories: list[History], labels: list[str]) -> Iterator[str]:
    """Yields the HTML that lists the settings in which the runs differ, and then those that they share."""

    def show(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    known = {
        label: history.config for label, history in zip(labels, histories, strict=True) if history.config
    }
    fields = dict.fromkeys(field for config in known.values() for field in config if field != "run_dir")
    order = {
        section: place for place, section in enumerate(dict.fromkeys(f.partition(".")[0] for f in fields))
    }
    fields = dict.fromkeys(sorted(fields, key=lambda field: order[field.partition(".")[0]]))
    rows = {field: [show(c[field]) if field in c else _ABSENT for c in known.values()] for field in fields}
    # A section that is null in one run and filled in another already shows in its fields.
    sections = {field.rpartition(".")[0] for field in fields}
    different = {
        field: cells for field, cells in rows.items() if len(set(cells)) > 1 and field not in sections
    }
    shared = {field: cells[:1] for field, cells in rows.items() if len(set(cells)) == 1}
    yield "<h2>Settings</h2>"
    yield from (f"<p>{label} has no config.yaml.</p>" for label in labels if label not in known)
    if len(known) > 1:
        yield _table(list(known), different) if different else "<p>The runs have the same settings.</p>"
    if shared:
        title = "The settings that they share" if len(known) > 1 else "All settings"
        yield f"<details><summary>{title}</summary>{_table(['Value'], shared)}</details>"


def _table(headings: list[str], rows: dict[str, list[str]]) -> str:
    """Returns an HTML table. The headings are HTML already, and the rows are text to be escaped."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>\n"
        for name, cells in rows.items()
    )
    return f'<div class="scroll"><table><thead><tr><td></td>{head}</tr></thead><tbody>{body}</tbody></table></div>'
