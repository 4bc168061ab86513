"""Whole commands beside transformers: fine-tuning a classifier, and `megalith test`. On a GPU if there is one.

python benchmarks/finetuning/heads.py [banking77] [test-classifier] [test-qa] [--data FOLDER] [--json FILE]

Without the published model or the data, it takes random weights of that shape and random texts of those lengths.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from heads_inputs import WORKLOADS, Inputs, write_inputs
from rich.console import Console
from rich.table import Table

from megalith.train.preflight.hardware import cpu_is_fast_at_bf16

ON_GPU = torch.cuda.is_available()
PEER = Path(__file__).with_name("heads_peer.py")


def commands(name: str, inputs: Inputs, folder: Path, options: argparse.Namespace) -> dict[str, list[Any]]:
    peer = [PEER, name, inputs.model, options.dtype, *inputs.files]
    if name != "banking77":
        ours = ["test", inputs.model, "--input", *inputs.files, "--json", "--dtype", options.dtype]
        return {
            "megalith": ["-m", "megalith", *ours],
            "transformers": peer,
            "transformers-sorted": [*peer, "--sorted"],
        }
    ours = [
        *(f"init_from={inputs.model}", "data.kind=classification", "data.columns.label=category"),
        *(f"data.train.files={inputs.files[0]}", f"data.validation.files={inputs.files[1]}"),
        *(
            "duration.epochs=1",
            "batch.micro_size=32",
            "optimizer.lr=3e-4",
            f"precision.dtype={options.dtype}",
        ),
        # 313 short steps do not repay the compiler.
        *("hardware.devices=1", "hardware.compile=false", f"run_dir={folder / 'run'}", *options.set),
    ]
    return {
        "megalith": ["-m", "megalith", "train", *ours],
        "transformers": [*peer, "--save", folder / "peer"],
    }


def timed(command: list[Any], score: str) -> dict[str, Any]:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        if process.returncode:
            return {"error": errors.read()[-2000:]}
        scores = json.loads(output.read().splitlines()[-1])
    found = scores.get(score, scores.get(f"validation_{score}"))
    return {"seconds": seconds, "cpu_seconds": usage.ru_utime + usage.ru_stime, "score": found}


def measure(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    workload, rounds = WORKLOADS[name], {}
    with tempfile.TemporaryDirectory() as scratch:
        inputs = write_inputs(name, Path(scratch), options.data, large=ON_GPU)
        for number in range(options.rounds):
            for side, command in commands(name, inputs, Path(scratch, str(number)), options).items():
                if side in (options.only or [side]):
                    rounds.setdefault(side, []).append(result := timed(command, workload.score))
                    print(f"{name}: {side} {result}", file=sys.stderr)
    rows = {}
    for side, results in rounds.items():
        failure = next((one for one in results if "error" in one), None)
        numbers = failure or {key: median(one[key] for one in results) for key in results[0]}
        rows[side] = {
            "workload": name,
            "side": side,
            "inputs": "real" if inputs.is_real else "random",
            **numbers,
        }
        if not inputs.is_real:
            rows[side].pop("score", None)
    ours = rows.get("megalith", {}).get("seconds")
    for side, row in rows.items():
        if ours and side != "megalith" and "seconds" in row:
            row |= {"ratio": row["seconds"] / ours} | (
                {"target": workload.target} if side == "transformers" else {}
            )
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    data = Path(__file__).resolve().parents[3] / "shared" / "data"
    parser.add_argument(
        "--data", type=Path, default=data, help="has banking77/{train,test}.csv and xquad/xquad.en.json"
    )
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of our training"
    )
    parser.add_argument("--only", action="append", metavar="SIDE", help="time only these")
    parser.add_argument("--rounds", type=int, default=1, help="take turns this often, and give the medians")
    parser.add_argument(
        "--dtype", choices=("fp32", "bf16"), default="bf16" if ON_GPU or cpu_is_fast_at_bf16() else "fp32"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)} here; choose from {', '.join(WORKLOADS)}")

    rows = [row for name in options.workloads or WORKLOADS for row in measure(name, options)]
    hardware = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} CPU cores"
    title = f"{hardware}, {options.dtype}, torch {torch.__version__}"
    forms = {"workload": "{}", "side": "{}", "inputs": "{}", "seconds": "{:.1f}", "cpu_seconds": "{:.1f}"}
    forms |= {"score": "{:.4f}", "ratio": "{:.2f}x", "target": "{:g}x"}
    table = Table(*forms, title=title, caption="A ratio is that side's time over Megalith's.")
    for row in rows:
        table.add_row(
            *(
                form.format(row[key]) if key in row else "failed" * ("error" in row)
                for key, form in forms.items()
            )
        )
    Console(width=130).print(table)
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps({"setting": title, "results": rows}, indent=1) + "\n")
    sys.exit(any("error" in row for row in rows if row["side"] == "megalith"))


if __name__ == "__main__":
    main()
