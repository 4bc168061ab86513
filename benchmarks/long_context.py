"""What a rank saves for backward under context parallelism, and how a sliding window's time grows with the length."""

import tempfile
import time
from pathlib import Path

import torch

from benchmarks.dry_run import Meter, alone_as, large_job
from megalith.models import GptConfig, build_model, prepare_batch
from megalith.train.engine.engine import Engine
from megalith.train.engine.loader import load_training

SIZES = {
    "num_layers": 4,
    "hidden_size": 256,
    "num_heads": 8,
    "num_kv_heads": 4,
    "ffn_size": 896,
    "vocab_size": 512,
}
WINDOW, LENGTHS = 256, (2048, 4096, 8192, 16384)


def activation_bytes(context: int) -> int:
    """The peak of a step at 8,192 tokens, above what the rank holds between steps."""
    overrides = [f"model.{name}={size}" for name, size in SIZES.items()]
    overrides += [
        "data.seq_length=8192",
        "data.reset_attention_mask=false",
        "precision.half_weights=false",
        "precision.dtype=fp32",
    ]
    overrides += [
        "parallel.tensor=1",
        "parallel.sequence=false",
        f"parallel.context={context}",
        "batch.global_size=null",
    ]
    with tempfile.TemporaryDirectory() as folder:
        job = large_job(Path(folder), overrides, "llama3-8b-32k")
        with alone_as(0, job) as world:
            (batch,) = load_training(job, world, [job.order.take(0, job.timeline.sizes.final)[0]])
            engine = Engine(job, world)
            with Meter() as meter:
                engine.step(batch, 0, 0.0, 1.0)
    return meter.peak


def step_seconds(length: int, window: int | None) -> float:
    config = GptConfig(
        **SIZES,
        positions="rotary",
        max_positions=length,
        window=window,
        hidden_dropout=0,
        attention_dropout=0,
    )
    model, tokens = build_model(config), torch.randint(SIZES["vocab_size"], (1, length))
    inputs = prepare_batch(
        config, {"tokens": tokens, "labels": tokens, "lengths": torch.tensor([length])}
    ).inputs
    times = []
    for _ in range(2):
        began = time.perf_counter()
        model(**inputs)["token_loss"].backward()
        times.append(time.perf_counter() - began)
    return min(times)


def main() -> None:
    whole = activation_bytes(1)
    for context in (2, 4):
        print(
            f"context {context}: {activation_bytes(context) / whole:.2f} of one rank's {whole / 2**20:.0f} MiB"
        )
    for length in LENGTHS:
        unlimited = f", and {step_seconds(length, None):.2f} s without" if length <= 8192 else ""
        print(
            f"{length:>6,} tokens: {step_seconds(length, WINDOW):.2f} s with a window of {WINDOW}{unlimited}",
            flush=True,
        )


if __name__ == "__main__":
    main()
