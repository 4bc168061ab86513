"""Draws charts as SVG. They hold numbers only: every name that a user chose is left to the page."""

import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogFormatter, MaxNLocator

from megalith.train.tools.report.history import Series

_MOST_POINTS = 400
_MOST_MARKERS = 40
_WIDE_RANGE = 30  # A largest value so many times the least calls for a logarithmic axis.
# This is Okabe and Ito's palette, whose colours people with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def colours(count: int) -> list[str]:
    """Returns a different colour for each of so many runs."""
    if count <= len(_COLOURS):
        return list(_COLOURS[:count])
    return [to_hex(matplotlib.colormaps["turbo"](place)) for place in np.linspace(0.03, 0.97, count)]


def condense(series: Series) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Cuts a series into at most 400 buckets. Returns their mean steps, and their mean, least and greatest values."""
    steps, values = np.asarray(series.steps), np.asarray(series.values)
    starts = np.unique(np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int))
    sizes = np.diff(starts, append=len(steps))
    return (
        np.add.reduceat(steps, starts) / sizes,
        np.add.reduceat(values, starts) / sizes,
        np.minimum.reduceat(values, starts),
        np.maximum.reduceat(values, starts),
    )


def line_chart(
    lines: Mapping[str, Series], *, from_zero: bool = False, marks: Mapping[str, Sequence[int]] | None = None
) -> bytes:
    """Returns an SVG chart of some series. `lines` and `marks`, the steps to flag, are keyed by colour."""
    figure, axes = _new_chart()
    for colour, series in lines.items():
        steps, means, least, greatest = condense(series)
        axes.plot(steps, means, color=colour, linewidth=1.4, marker="o" * (len(steps) <= _MOST_MARKERS), ms=3)
        if len(steps) < len(series.steps):  # A mean would hide the spikes.
            axes.fill_between(steps, least, greatest, color=colour, alpha=0.2, linewidth=0)
    for colour, flagged in (marks or {}).items():
        if shown := flagged[:: len(flagged) // _MOST_POINTS + 1]:
            axes.plot(shown, [0.02] * len(shown), "x", color=colour, transform=axes.get_xaxis_transform())
    low, high = min(min(s.values) for s in lines.values()), max(max(s.values) for s in lines.values())
    if not from_zero and low > 0 and high > _WIDE_RANGE * low:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=True))
    elif from_zero and high > 0:
        axes.set_ylim(0, 1.05 * high)
    axes.yaxis.set_major_formatter(
        EngFormatter(sep="") if high >= 1e4 else FuncFormatter(lambda y, _: f"{y:.5g}")
    )
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    return _svg(figure)


def load_map(loads: np.ndarray) -> bytes:
    """Returns an SVG heat map of [layers, experts] loads, which are multiples of an even share."""
    figure, axes = _new_chart()
    scale = TwoSlopeNorm(1, 0, max(2, loads.max()))
    cells = axes.imshow(loads, cmap="coolwarm", norm=scale, aspect="auto", interpolation="none")
    figure.colorbar(cells, label="× an even share")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="expert", ylabel="expert layer")
    return _svg(figure)


def _new_chart() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.6, 3.1), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return figure, axes


def _svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    # With a fixed salt and no date, the same runs give the same page.
    with matplotlib.rc_context({"svg.hashsalt": "megalith"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
