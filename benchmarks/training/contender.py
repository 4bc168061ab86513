"""Times one side of a workload in a process of its own, and prints each step's seconds as JSON."""

import json
import os
import resource
import sys
import time
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path


def megalith(folder: Path, overrides: list[str]) -> tuple[list[float], float]:
    """Each step's seconds, and the time at which the first one ended."""
    from megalith.cli import main

    run = folder / f"run-{os.getpid()}"
    command = ["train", str(folder / "settings.yaml"), f"run_dir={run}", "log.progress=false", *overrides]
    with redirect_stdout(sys.stderr):
        main(command, standalone_mode=False)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    seconds = [row["step_seconds"] for row in rows]
    return seconds, (run / "metrics.jsonl").stat().st_mtime - sum(seconds[1:])


def peer(folder: Path, name: str, dtype: str) -> tuple[list[float], float]:
    """A plain loop with autocast, clipping and fused AdamW. Its batches are ready-made, and it logs nothing."""
    import torch
    from peers import own_loss, training_step, transformers_model
    from pydantic import TypeAdapter

    from megalith.models import ModelConfig

    config = TypeAdapter(ModelConfig).validate_python(
        json.loads((folder / "settings.yaml").read_text())["model"]
    )
    model = transformers_model(config).to("cuda" if torch.cuda.is_available() else "cpu")
    forward = torch.compile(model) if name.endswith("compiled") else model
    step = training_step(model, own_loss(forward, config.family), dtype)
    steps = torch.load(folder / "batches.pt", weights_only=True)
    ends = [time.time()]
    for micro_batches in steps:
        assert step(micro_batches).isfinite()
        ends.append(time.time())
    return [stop - start for start, stop in pairwise(ends)], ends[1]


def peak_bytes() -> int:
    import torch

    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # There, getrusage starts from the parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    folder, name, dtype, *overrides = sys.argv[1:]
    if name.startswith("megalith"):
        seconds, first_ended = megalith(Path(folder), [f"precision.dtype={dtype}", *overrides])
    else:
        seconds, first_ended = peer(Path(folder), name, dtype)
    print(json.dumps({"seconds": seconds, "first_ended": first_ended, "peak_bytes": peak_bytes()}))
