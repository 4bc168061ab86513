"""Times one piece of work through Megalith's command, through its Python API and through a peer.

A benchmark script gives `main` its workloads. Each side of a workload runs in a new process, so its time includes
imports and loading, and its peak memory is its own. Sides whose names start with "megalith" are ours. A script must
import libraries inside its functions, since every side's process imports the script.
"""

import argparse
import contextlib
import inspect
import io
import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

Row = dict[str, Any]


class Side(NamedTuple):
    """A function of a script, and its arguments."""

    script: str
    function: str
    arguments: tuple[Any, ...]


class Workload(NamedTuple):
    """One piece of work, and what we aim for beside the fastest peer."""

    sides: Callable[[Path, argparse.Namespace], Mapping[str, Side]]
    """Writes the inputs into an empty folder, and returns the sides by name. It is called once for each round."""
    size: int
    """The default of `options.size`, such as a number of rows."""
    target: float | None = None
    """The peer's time over ours."""
    memory_target: float | None = None
    """Our peak memory over the peer's."""


def call(function: Callable[..., Row | None], *arguments: Any) -> Side:
    """Returns a side that calls a script's top-level function. Paths arrive as strings, and the rest as JSON.

    The function may return a dict of further numbers to show, such as a score. If every side gives `work_seconds`,
    its time without imports and loading, that is compared too.
    """
    return Side(inspect.getfile(function), function.__name__, arguments)


def command(*words: Any, show: tuple[str, ...] = ()) -> Side:
    """Returns a side that runs `megalith WORDS`. `show` names numbers in the JSON that it prints last."""
    return call(_run_megalith, [str(word) for word in words], show)


def device() -> str:
    """Returns the device that every side should use."""
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def peak_bytes() -> int:
    """Returns this process's peak memory: on the GPU if it used one, and otherwise resident."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # There, getrusage starts from the parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(description: str, workloads: Mapping[str, Workload]) -> None:
    """Runs the workloads that the command line names, and prints a table. Exits with 1 if a side of ours fails."""
    import torch

    options = _parse_options(description, workloads)
    hardware = torch.cuda.get_device_name() if device() == "cuda" else f"{os.cpu_count()} CPU cores"
    title = f"{hardware}, {options.dtype}, torch {torch.__version__}"
    rows = []
    for name in options.workloads or workloads:
        sized = argparse.Namespace(**vars(options) | {"size": options.size or workloads[name].size})
        rows += _measure(name, workloads[name], sized)
    _show(rows, title)
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps({"setting": title, "results": rows}, indent=1) + "\n")
    sys.exit(any("error" in row for row in rows if _is_ours(row)))


def _parse_options(description: str, workloads: Mapping[str, Workload]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    data = Path(__file__).resolve().parents[2] / "shared" / "data"
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(workloads)}")
    parser.add_argument("--size", type=int, help="how much work, such as the number of rows")
    parser.add_argument("--data", type=Path, default=data, help="the folder of data sets")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="bf16" if device() == "cuda" else "fp32")
    parser.add_argument("--only", action="append", metavar="SIDE", help="time only these")
    parser.add_argument("--rounds", type=int, default=1, help="take turns this often, and give the medians")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(workloads):
        parser.error(f"no workload {', '.join(unknown)} here; choose from {', '.join(workloads)}")
    return options


def _measure(name: str, workload: Workload, options: argparse.Namespace) -> list[Row]:
    """Returns a row of medians for each side. Ours also have their ratios to the fastest peer."""
    results: dict[str, list[Row]] = {}
    for _ in range(max(1, options.rounds)):
        with tempfile.TemporaryDirectory() as folder:
            for label, side in workload.sides(Path(folder), options).items():
                if label in (options.only or [label]):
                    results.setdefault(label, []).append(result := _run_in_new_process(side))
                    print(f"{name}: {label} {result}", file=sys.stderr)
    rows = []
    for label, rounds in results.items():
        failure = next((result for result in rounds if "error" in result), None)
        numbers = failure or {key: median(result[key] for result in rounds) for key in rounds[0]}
        rows.append({"workload": name, "size": options.size, "side": label, **numbers})
    finished = [row for row in rows if "error" not in row]
    if peers := [row for row in finished if not _is_ours(row)]:
        best = min(peers, key=lambda row: row["seconds"])
        for row in filter(_is_ours, finished):
            row |= {"ratio": best["seconds"] / row["seconds"], "target": workload.target}
            if all("work_seconds" in side for side in (row, *peers)):
                row["work_ratio"] = min(peer["work_seconds"] for peer in peers) / row["work_seconds"]
            row |= {"memory_ratio": row["peak_gb"] / best["peak_gb"], "memory_target": workload.memory_target}
    return rows


def _is_ours(row: Row) -> bool:
    return row["side"].startswith("megalith")


def _run_in_new_process(side: Side) -> Row:
    with tempfile.NamedTemporaryFile("r") as report:
        words = [sys.executable, __file__, json.dumps(side, default=str), report.name]
        began = time.perf_counter()
        process = subprocess.run(words, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if process.returncode:
            return {"error": process.stderr[-2000:]}
        return {"seconds": seconds, **json.load(report)}


def _run_megalith(words: list[str], show: list[str]) -> Row:
    sys.argv = ["megalith", *words]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as output:
        try:
            runpy.run_module("megalith", run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise
    output.seek(0)
    printed = json.loads(output.read().splitlines()[-1]) if show else {}
    return {key: printed[key] for key in show}


def _show(rows: list[Row], title: str) -> None:
    from rich.console import Console
    from rich.table import Table

    def cell(row: Row, key: str) -> str:
        value = row.get(key)
        if value is None:
            return "failed" if "error" in row else ""
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    keys = dict.fromkeys(key for row in rows for key in row if key != "error" and row[key] is not None)
    caption = "ratio is the fastest peer's time over ours; memory_ratio is our peak over that peer's."
    table = Table(*keys, title=title, caption=caption)
    for row in rows:
        table.add_row(*(cell(row, key) for key in keys))
    Console(width=180).print(table)


if __name__ == "__main__":
    script, function, arguments = json.loads(sys.argv[1])
    report_path = Path(sys.argv[2])
    sys.path.insert(0, str(Path(script).parent))
    returned = __import__(Path(script).stem).__dict__[function](*arguments) or {}
    report_path.write_text(json.dumps({"peak_gb": peak_bytes() / 1e9, **returned}))
