"""Times the real trainer beside its peers on the same batches, at sizes for a CPU. race.py has those for a GPU.

python benchmarks/training/run.py [WORKLOAD...] [--json FILE] [--squad dev-v1.1.json] [--set KEY=VALUE]
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

import torch
from inputs import model_config, trainers_batches, write_settings
from rich.console import Console
from rich.table import Table
from workloads import CPU_WORKLOADS, Workload

from megalith.train.devices import peak_flops
from megalith.train.model.specs.flops import step_flops, token_counts
from megalith.train.preflight.hardware import cpu_is_fast_at_bf16

ON_GPU = torch.cuda.is_available()
Row = dict[str, Any]


def save_batches(workload: Workload, settings: Path) -> tuple[int, float]:
    """Saves the trainer's batches for the peers. Returns the tokens and the needed FLOPs of the timed steps."""
    steps = trainers_batches(workload, settings)
    torch.save(steps, settings.with_name("batches.pt"))
    counts = Counter()
    for batch in itertools.chain(*steps[workload.warmup :]):
        counts.update(token_counts({key: ids.numpy() for key, ids in batch.items()}))
    tokens = counts["real"] + counts["real_targets"] if workload.data == "pairs" else counts["padded"]
    return tokens, step_flops(model_config(workload), counts)


def measure(workload: Workload, options: argparse.Namespace) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        tokens, flops = save_batches(workload, write_settings(workload, folder, options.squad))
        for name in options.only or ("megalith", *workload.peers):
            command = [sys.executable, Path(__file__).with_name("contender.py"), folder, name, options.dtype]
            began = time.time()
            process = subprocess.run([*command, *options.set], capture_output=True, text=True)
            row: Row = {"workload": workload.name, "trainer": name}
            if process.returncode:
                row["error"] = process.stderr[-2000:]
                print(f"{name} failed on {workload.name}:\n{row['error']}", file=sys.stderr)
            else:
                result = json.loads(process.stdout.splitlines()[-1])
                seconds = sum(result["seconds"][workload.warmup :])
                peak = peak_flops(torch.device("cuda" if ON_GPU else "cpu"))
                row |= {
                    "tokens_per_second": tokens / seconds,
                    "mfu": peak and flops / seconds / peak,
                    "peak_gib": result["peak_bytes"] / 2**30,
                    "first_step_seconds": result["first_ended"] - began,
                }
            rows.append(row)
            print(f"{workload.name}: {name} took {time.time() - began:.0f} s", file=sys.stderr)
    timed = [row for row in rows if "error" not in row]
    peers = [row["tokens_per_second"] for row in timed if row["trainer"] in workload.peers]
    for row in timed if peers else ():
        if row["trainer"] not in workload.peers:
            row |= {"ratio": row["tokens_per_second"] / max(peers), "target": workload.target}
    return rows


def medians(rounds: list[list[Row]]) -> list[Row]:
    """One row for each trainer, with the range of its ratios. A failure in any round stands for all."""
    merged = []
    for rows in zip(*rounds, strict=True):
        if failure := next((row for row in rows if "error" in row), None):
            merged.append(failure)
            continue
        numbers = [key for key in rows[0] if all(isinstance(row.get(key), float) for row in rows)]
        row = rows[0] | {key: median(row[key] for row in rows) for key in numbers}
        if "ratio" in numbers and len(rows) > 1:
            row["range"] = [extreme(each["ratio"] for each in rows) for extreme in (min, max)]
        merged.append(row)
    return merged


def show(rows: list[Row], title: str) -> None:
    columns = {
        "workload": ("workload", "{}"),
        "trainer": ("trainer", "{}"),
        "tokens_per_second": ("tokens/s", "{:,.0f}"),
        "mfu": ("MFU", "{:.1%}"),
        "peak_gib": ("peak GiB", "{:.2f}"),
        "first_step_seconds": ("first step", "{:.1f} s"),
        "ratio": ("ratio", "{:.2f}x"),
        "range": ("range", "{0[0]:.2f} to {0[1]:.2f}"),
        "target": ("target", "{:g}x"),
    }
    table = Table(*(heading for heading, _ in columns.values()), title=title)
    for row in rows:
        missing = "failed" if "error" in row else ""
        table.add_row(
            *(form.format(row[key]) if row.get(key) else missing for key, (_, form) in columns.items())
        )
    Console(width=130).print(table)


def main() -> None:
    known = {workload.name: workload for workload in CPU_WORKLOADS}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(known)}")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument(
        "--squad", type=Path, help="a SQuAD file, in the place of random pairs of its lengths"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of ours")
    parser.add_argument("--only", action="append", metavar="TRAINER", help="time only these")
    parser.add_argument("--rounds", type=int, default=1, help="take turns this often, and give the medians")
    fastest = "bf16" if ON_GPU or cpu_is_fast_at_bf16() else "fp32"
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default=fastest)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(known):
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(known)}")

    hardware = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} CPU cores"
    title = f"{hardware}, {options.dtype}, torch {torch.__version__}"
    rows = []
    for name in options.workloads or known:
        rows += medians([measure(known[name], options) for _ in range(max(1, options.rounds))])
    show(rows, title)
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps({"setting": title, "results": rows}, indent=1) + "\n")
    sys.exit(any("error" in row for row in rows if row["trainer"].startswith("megalith")))


if __name__ == "__main__":
    main()
