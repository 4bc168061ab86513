"""Lays a report out as plain text."""

from collections.abc import Mapping, Sequence
from typing import Any

from megalith.eval._common.errors import printable
from megalith.eval.errors import quote

_TEXT_WIDTH = 100
_OUT_OF_100 = ("squad", "bleu", "chrf")  # The other metrics are at most 1.


def render(report: Mapping[str, Any], keys: Sequence[str]) -> str:
    """Returns the report of `score_file` as tables. `keys` are the metric's headline scores."""
    digits = 3 if report["metric"] in _OUT_OF_100 else 4
    blocks = [_heading(report), _scores(report, keys, digits)]
    if "per_class" in report:
        blocks.append(render_classes(report["per_class"]))
    if "comparison" in report:
        blocks.append(_comparison(report, digits))
    if "worst" in report:
        blocks.append("Worst examples" if report["worst"] else "No example is wrong.")
        blocks.extend(map(_example, report["worst"]))
    return "\n\n".join(blocks)


def render_classes(report: Mapping[str, Mapping[str, float]]) -> str:
    """Returns the result of `Scorer.per_class` as a table."""
    keys = ("precision", "recall", "f1")
    rows = [
        [printable(name), *(f"{scores[key]:.4f}" for key in keys), f"{scores['support']:,}"]
        for name, scores in report.items()
    ]
    return _table([["class", *keys, "support"], *rows])


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Returns rows as aligned text: the first column to the left and the others to the right. Rows may be short."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def _heading(report: Mapping[str, Any]) -> str:
    """Returns the lines that name the metric and its settings, and count unusable predictions."""
    lines = [f"Metric: {report['metric']}"]
    if "average" in report:
        lines[0] += f", {report['average']} average"
    if "positive_class" in report:
        lines[0] += f", of the class {quote(report['positive_class'])}"
    if "normalizer" in report:
        lines[0] += f", by the rules of v{report['squad_version']}"
        lines.append(f"Normaliser: {report['language']} ({report['normalizer']})")
    if "signature" in report:
        lines.append(f"Signature: {report['signature']}")
    if report["missing"]:
        lines.append(f"Missing predictions: {report['missing']:,}")
    if report.get("unknown_predictions"):
        lines.append(f"Unknown predictions: {report['unknown_predictions']:,}")
    return "\n".join(lines)


def _scores(report: Mapping[str, Any], keys: Sequence[str], digits: int) -> str:
    """Returns the table of scores."""

    def row(title: str, names: Sequence[str], total: str) -> list[str]:
        return [title, *(f"{report[name]:.{digits}f}" for name in names), f"{report[total]:,}"]

    rows = [["", *keys, "total"], row("all", keys, "total")]
    if "bootstrap" in report:
        bounds = [report["bootstrap"]["intervals"][key] for key in keys]
        rows.append(["95% interval", *(f"{low:.{digits}f} to {high:.{digits}f}" for low, high in bounds)])
    if "HasAns_total" in report and "NoAns_total" in report:
        for title, group in (("has answer", "HasAns"), ("no answer", "NoAns")):
            rows.append(row(title, [f"{group}_exact", f"{group}_f1"], f"{group}_total"))
    if "best_f1" in report:
        best = ("best_exact", "best_f1")
        rows.append(row("at best threshold", best, "total"))
        rows.append(["best threshold", *(f"{report[f'{name}_thresh']:.6g}" for name in best)])
    return _table(rows)


def _comparison(report: Mapping[str, Any], digits: int) -> str:
    """Returns the table that compares two systems."""
    comparison = report["comparison"]
    rows = [["", "this", "other", "difference", "95% interval", "p"]]
    for key in comparison["difference"]:
        low, high = comparison["intervals"][key]
        rows.append(
            [
                key,
                f"{report[key]:.{digits}f}",
                f"{comparison['scores'][key]:.{digits}f}",
                f"{comparison['difference'][key]:+.{digits}f}",
                f"{low:+.{digits}f} to {high:+.{digits}f}",
                f"{comparison['p_values'][key]:.2g}",
            ]
        )
    resamples = report["bootstrap"]["resamples"]
    return f"Compared with {comparison['file']} (paired bootstrap, {resamples:,} resamples)\n{_table(rows)}"


def _example(detail: Mapping[str, Any]) -> str:
    """Returns the lines that show one of the worst examples."""
    title = f"example {detail['example']}" + (f", id {quote(detail['id'])}" if "id" in detail else "")
    scores = ", ".join(f"{key} {value:.4g}" for key, value in detail.items() if isinstance(value, float))
    texts = {key: detail[key] for key in ("input", "pred", "label") if key in detail}
    if "other" in detail:
        texts["other"] = detail["other"]["pred"]
    lines = [
        f"  {key:<5}  {'(missing)' if text is None else quote(text, _TEXT_WIDTH)}"
        for key, text in texts.items()
    ]
    return "\n".join([f"{title}: {scores}" if scores else title, *lines])
