"""The speed part of the GPU check: each trainer on each workload, in a process of training/race.py."""

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from isolated import Case, run_cases
from training.workloads import GPU_WORKLOADS, MORE_GPU_WORKLOADS, Workload
from wheel_needs import ROOT

Row = dict[str, Any]

_COLUMNS = {
    "step_ms": ("step ms", "{:.1f}"),
    "target_ms": ("target", "{:g}"),
    "busy": ("busy", "{:.0%}"),
    "peak_gib": ("peak GiB", "{:.1f}"),
    "peer_ms": ("peer ms", "{:.1f}"),
    "peer_busy": ("busy", "{:.0%}"),
    "ratio": ("ratio", "{:.2f}x"),
    "target": ("target", "{:g}x"),
}


def run_speed(
    output: Path, environment: Mapping[str, str], names: Sequence[str], toy: bool, deadline: float
) -> bool:
    """Times the named workloads, or else the usual ones. Returns whether Megalith ran them all; a peer may fail."""
    known = {workload.name: workload for workload in (*GPU_WORKLOADS, *MORE_GPU_WORKLOADS)}
    if unknown := set(names) - known.keys():
        sys.exit(f"There is no workload {', '.join(sorted(unknown))}. The workloads are: {' '.join(known)}")
    workloads = [known[name] for name in dict.fromkeys(names)] or GPU_WORKLOADS
    trainers = dict.fromkeys(
        pair for one in workloads for pair in [(one.name, "megalith"), *_peers_of(one, workloads)]
    )
    threads = {"OMP_NUM_THREADS": "1" if toy else "4", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    environment = {**environment, **threads, **({"TORCHDYNAMO_DISABLE": "1"} if toy else {})}
    results: dict[str, Row] = {}
    with tempfile.TemporaryDirectory(prefix="speed-") as scratch:
        command = [sys.executable, "benchmarks/training/race.py", scratch, *["--toy"] * toy]
        cases = [Case(".".join(pair), [*command, *pair]) for pair in trainers]
        # Toys share no card, and a small machine could not hold them all at once.
        with closing(run_cases(cases, 2 if toy else len(cases), deadline, ROOT, environment)) as ending:
            for result in ending:
                print(
                    f"{result.outcome:9} {result.seconds:5.0f} s  {result.name:40} {result.reason}".rstrip(),
                    flush=True,
                )
                if result.outcome == "passed":
                    results[result.name] = json.loads(Path(scratch, f"{result.name}.json").read_text())
                else:
                    results[result.name] = {
                        "error": f"{result.outcome}: {result.reason}",
                        "output": result.output,
                    }
                # After each one, since whoever runs this may have a deadline too.
                output.write_text(json.dumps({"toy": toy, "trainers": results}, indent=1) + "\n")
    rows = [_summary(workload, workloads, results, toy) for workload in workloads]
    output.write_text(json.dumps({"toy": toy, "workloads": rows, "trainers": results}, indent=1) + "\n")
    _show(rows)
    return all("step_ms" in row for row in rows)


def _peers_of(workload: Workload, workloads: Sequence[Workload]) -> list[tuple[str, str]]:
    """Returns each peer's workload and trainer. Workloads that differ only in our precision share their peers."""

    def work(one: Workload) -> tuple[object, ...]:
        lora = [setting for setting in one.settings if setting.startswith("lora.")]
        return one.model, one.data, one.seq_length, one.micro_size, one.global_size, lora

    first = next(one for one in workloads if work(one) == work(workload))
    return [(first.name, trainer) for trainer in workload.peers]


def _summary(workload: Workload, workloads: Sequence[Workload], results: Mapping[str, Row], toy: bool) -> Row:
    """Returns a workload's line of the table. "busy" is the share of a step in which some kernel runs."""
    ours = results[f"{workload.name}.megalith"]
    row = {"workload": workload.name} | {key: ours[key] for key in ("error", "warnings") if key in ours}
    if "error" in ours:
        return row
    row |= {
        "step_ms": ours["step_ms"],
        "busy": ours["busy_ms"] / ours["step_ms"],
        "peak_gib": ours["peak_gib"],
    }
    row |= {} if toy else {"target_ms": workload.target_ms, "target": workload.target}
    peers = [results[".".join(pair)] for pair in _peers_of(workload, workloads)]
    if best := min(
        (peer for peer in peers if "error" not in peer), key=lambda peer: peer["step_ms"], default=None
    ):
        row |= {"peer_ms": best["step_ms"], "peer_busy": best["busy_ms"] / best["step_ms"]}
        row["ratio"] = best["step_ms"] / ours["step_ms"]
    return row


def _show(rows: list[Row]) -> None:
    print(f"\n{'workload':16}" + "".join(f"{heading:>10}" for heading, _ in _COLUMNS.values()))
    for row in rows:
        cells = (form.format(row[key]) if row.get(key) else "" for key, (_, form) in _COLUMNS.items())
        print(
            f"{row['workload']:16}" + (row.get("error") or "".join(f"{cell:>10}" for cell in cells)).rstrip()
        )
    for row in rows:
        for warning in row.get("warnings", ()):
            print(f"{row['workload']}: {warning}")
