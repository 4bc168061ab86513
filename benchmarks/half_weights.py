"""The host's time for a step with half weights, beside autocast's, on a toy model whose arithmetic takes almost none.

python benchmarks/half_weights.py [--layers 12] [--steps 30] [--accumulation 1 2]

A small model on a GPU waits for the host in the same way, unless its step is replayed as a CUDA graph.
"""

import argparse
import tempfile
import time
from statistics import median

import numpy as np
import torch

from megalith.parallel import World, join_world
from megalith.train import load_settings
from megalith.train.engine.engine import Engine
from megalith.train.engine.loader import load_training
from megalith.train.preflight.job import prepare_job

TOY = (
    "model.family=gpt model.hidden_size=16 model.num_heads=2 model.max_positions=8 data.mock=true "
    "tokenizer.type=NullTokenizer tokenizer.vocab_size=63 "
    "data.seq_length=8 batch.micro_size=2 duration.steps=1 optimizer.lr=1e-3 precision.dtype=bf16 "
    "hardware.accelerator=cpu validation.batches=0 validation.test_batches=0"
)
WARM_UP_STEPS = 3


def step_seconds(world: World, folder: str, layers: int, accumulation: int, steps: int) -> list[float]:
    """Returns the median time of a step under autocast and with half weights. The two take turns."""
    runs = []
    for half_weights in (False, True):
        own = f"model.num_layers={layers} batch.accumulation={accumulation} precision.half_weights={half_weights}"
        job = prepare_job(load_settings([*TOY.split(), *own.split(), f"run_dir={folder}"]).config)
        (batch,) = load_training(job, world, [np.arange(2 * accumulation)])
        runs.append((Engine(job, world), batch))
    times: list[list[float]] = [[], []]
    for step in range(WARM_UP_STEPS + steps):
        for (engine, batch), own_times in zip(runs, times, strict=True):
            began = time.perf_counter()
            engine.step(batch, step, 1e-3, 1.0)
            own_times.append(time.perf_counter() - began)
    return [median(own_times[WARM_UP_STEPS:]) for own_times in times]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--accumulation", type=int, nargs="+", default=[1, 2], help="micro-batches in a step")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, join_world() as world:
        for accumulation in options.accumulation:
            autocast, half = step_seconds(world, folder, options.layers, accumulation, options.steps)
            print(
                f"{options.layers} layers, accumulation {accumulation}: autocast {1e3 * autocast:.1f} ms, "
                f"half weights {1e3 * half:.1f} ms, {half / autocast:.2f}x"
            )


if __name__ == "__main__":
    main()
