"""The memory that `megalith plan` estimates, beside the peak that real training steps reach.

On the CPU (Linux only) that is the growth of each rank's resident memory, as the kernel counts it.
With --gpu it is the peak of PyTorch's allocator.
"""

import ctypes
import gc
import re
import statistics
import tempfile
from pathlib import Path

import click
import numpy as np
import torch
import yaml

from megalith.indexed_data import IndexedDatasetWriter
from megalith.parallel import World, join_world, launch
from megalith.train import load_settings
from megalith.train.engine.engine import Engine
from megalith.train.engine.loader import load_training
from megalith.train.preflight.job import Job, prepare_job
from megalith.train.tools.plan.memory import rank_memory
from megalith.train.tools.plan.search import own_placement, workload

VOCABULARY = 4000
M_MMAP_THRESHOLD = -3
TWO = "hardware.devices=2"
NO_DROPOUT = "model.hidden_dropout=0 model.attention_dropout=0"
GATED = f"model.gated=true model.activation=silu model.positions=rotary {NO_DROPOUT}"
CASES = {
    "GPT": "",
    "no dropout": NO_DROPOUT,
    "one pass a step": "batch.global_size=2",
    "weights dominate": "data.seq_length=16",
    "selective recompute": "memory.recompute=selective",
    "full recompute": "memory.recompute=full",
    "bf16 autocast": "precision.dtype=bf16",
    "bf16 weights": "precision.dtype=bf16 precision.half_weights=true",
    "Llama": f"{GATED} model.norm=rmsnorm",
    "Gemma 3": f"{GATED} model.norm=rmsnorm1p model.qk_norm=true model.output_norms=true model.window=64",
    "latent attention": f"{GATED} model.norm=rmsnorm model.qk_norm=true model.latent.kv_rank=64",
    "4 experts": "model.moe.num_experts=4",
    "BERT": "model.family=bert",
    "T5": "model.family=t5 tokenizer.extra_ids=100",
    "data 2": f"{TWO} batch.global_size=8",
    "data 2, ZeRO-1": f"{TWO} batch.global_size=8 parallel.sharding=optimizer",
    "data 2, ZeRO-2": f"{TWO} batch.global_size=8 parallel.sharding=gradients",
    "data 2, ZeRO-3": f"{TWO} batch.global_size=8 parallel.sharding=full",
    "ZeRO-1, weights dominate": f"{TWO} batch.global_size=8 parallel.sharding=optimizer data.seq_length=16",
    "ZeRO-3, weights dominate": f"{TWO} batch.global_size=8 parallel.sharding=full data.seq_length=16",
    "tensor 2": f"{TWO} parallel.tensor=2",
    "tensor 2, sequence": f"{TWO} parallel.tensor=2 parallel.sequence=true",
    "pipeline 2": f"{TWO} parallel.pipeline=2 batch.global_size=8",
    "pipeline 2, interleaved": f"{TWO} parallel.pipeline=2 parallel.virtual_stages=2 batch.global_size=8",
    "expert 2": f"{TWO} model.moe.num_experts=4 parallel.expert=2 batch.global_size=8",
}


def write_settings(folder: Path, layers: int, hidden: int, length: int) -> Path:
    """Random documents that are long enough to fill every sample."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(VOCABULARY - 5))]
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    with IndexedDatasetWriter(folder / "data", vocab_size=VOCABULARY) as writer:
        for document in np.random.default_rng(0).integers(5, VOCABULARY, (4, 40, length // 2)):
            writer.add_document(document)
    settings = {
        "run_dir": str(folder / "run"),
        "model": {
            "family": "gpt",
            "num_layers": layers,
            "hidden_size": hidden,
            "num_heads": 4,
            "max_positions": 2048,
        },
        "tokenizer": {"type": "BertWordPieceLowerCase", "vocab_file": str(folder / "vocab.txt")},
        "data": {"prefixes": str(folder / "data"), "split": "1,0,0", "seq_length": length},
        "batch": {"micro_size": 2, "global_size": 4},
        "duration": {"steps": 1},
        "optimizer": {"lr": 1e-4},
        "precision": {"dtype": "fp32"},
        "hardware": {"accelerator": "cpu"},
    }
    (folder / "settings.yaml").write_text(yaml.safe_dump(settings))
    return folder / "settings.yaml"


def estimated_and_measured(settings: list[str]) -> list[tuple[float, int]]:
    """In bytes, for each rank. Each is a new process."""
    job = prepare_job(load_settings(settings).config)
    work = workload(job.config)
    place = own_placement(
        job.config, work, job.devices.ranks, job.devices.per_node, job.devices.kind == "cuda"
    )
    return [
        (rank_memory(place, stage).total, peak) for stage, peak in launch(_measure, job.devices.ranks, job)
    ]


def _measure(job: Job) -> tuple[int, int]:
    layout = job.config.parallel
    with join_world(
        job.devices.kind, tensor=layout.tensor, pipeline=layout.pipeline, context=layout.context
    ) as world:
        if job.devices.kind == "cuda":
            _train(job, world)
            return world.pipeline.rank, torch.cuda.max_memory_allocated()
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 1 << 14)  # So that a freed tensor's pages go back at once.
        _train(job, world)  # Code and libraries' own buffers, which are no part of the estimate, load now.
        gc.collect()
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _status("VmRSS")
        _train(job, world)
        return world.pipeline.rank, _status("VmHWM") - before


def _train(job: Job, world: World) -> None:
    config, engine = job.config, Engine(job, world)
    indices, _ = job.order.take(0, job.timeline.sizes.final)
    for batch in list(load_training(job, world, [indices])):
        engine.step(batch, 0, config.optimizer.lr, 1.0)


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--layers", default=8)
@click.option("--hidden", default=256)
@click.option("--length", default=256)
@click.option("--only", default="", help="Run the cases whose names match this regular expression.")
@click.option("--gpu", is_flag=True)
def main(layers: int, hidden: int, length: int, only: str, gpu: bool) -> None:
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        base = [
            str(write_settings(Path(folder), layers, hidden, length)),
            *["hardware.accelerator=gpu"] * gpu,
        ]
        for name, overrides in CASES.items():
            if re.search(only, name) and not (gpu and TWO in overrides and torch.cuda.device_count() < 2):
                ranks = estimated_and_measured([*base, "hardware.devices=1", *overrides.split()])
                estimate, peak = (max(column) for column in zip(*ranks, strict=True))
                errors.append(estimate / peak - 1)
                print(
                    f"{name:<26}{estimate / 2**20:8.1f} MiB estimated{peak / 2**20:8.1f} measured{errors[-1]:+8.1%}"
                )
    print(
        f"Error: {min(errors):+.1%} to {max(errors):+.1%}; mean size {statistics.fmean(map(abs, errors)):.1%}"
    )


if __name__ == "__main__":
    main()
