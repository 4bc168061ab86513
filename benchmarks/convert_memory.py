"""Peak memory of `megalith convert` on a 1.3B GPT in fp16, from a Megatron-LM checkpoint at TP 2 x PP 2, and a Mixtral.

    python benchmarks/convert_memory.py [SCRATCH]

Needs 18 GB of disk. Exits with status 1 if a conversion peaks above 1.5 times the size of the weights.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

LAYERS, WIDTH, HEADS, VOCABULARY, POSITIONS = 24, 2048, 32, 50432, 2048
LIMIT = 1.5


def rank_shapes(stage: int) -> dict[str, tuple[int, ...]]:
    """The weights of one of two tensor ranks, in one of two stages."""
    block = {
        "input_layernorm": (WIDTH,),
        "self_attention.query_key_value": (3 * WIDTH // 2, WIDTH),
        "self_attention.dense": (WIDTH, WIDTH // 2),
        "post_attention_layernorm": (WIDTH,),
        "mlp.dense_h_to_4h": (2 * WIDTH, WIDTH),
        "mlp.dense_4h_to_h": (WIDTH, 2 * WIDTH),
    }
    modules = {f"layers.{layer}.{name}": block[name] for layer in range(LAYERS // 2) for name in block}
    if stage == 0:
        tables = {
            "language_model.embedding.word_embeddings.weight": (VOCABULARY // 2, WIDTH),
            "language_model.embedding.position_embeddings.weight": (POSITIONS, WIDTH),
        }
    else:
        tables = {"word_embeddings_for_head.weight": (VOCABULARY // 2, WIDTH)}
        modules["final_layernorm"] = (WIDTH,)
    return tables | {
        f"language_model.encoder.{name}.{part}": shape if part == "weight" else shape[:1]
        for name, shape in modules.items()
        for part in ("weight", "bias")
    }


def write_checkpoint(folder: Path) -> None:
    import torch

    arguments = argparse.Namespace(
        num_layers=LAYERS,
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
    )
    for rank, stage in itertools.product(range(2), range(2)):
        model = {
            name: torch.full(shape, 0.01, dtype=torch.half) for name, shape in rank_shapes(stage).items()
        }
        place = folder / f"mp_rank_{rank:02d}_{stage:03d}"
        place.mkdir(parents=True)
        torch.save(
            {"args": arguments, "checkpoint_version": 3.0, "model": model}, place / "model_optim_rng.pt"
        )


def write_mixtral(folder: Path) -> None:
    import torch

    from megalith.models import GptConfig, MoeConfig, build_model, save_hf_model

    config = GptConfig(
        num_layers=12,
        hidden_size=1024,
        num_heads=16,
        ffn_size=3584,
        vocab_size=32000,
        positions="rotary",
        norm="rmsnorm",
        activation="silu",
        gated=True,
        bias=False,
        moe=MoeConfig(num_experts=8, every=1, top_k=2),
    )
    shapes = build_model(config, device="meta").state_dict()
    save_hf_model(
        config,
        {name: torch.full(like.shape, 0.01, dtype=torch.half) for name, like in shapes.items()},
        folder,
    )


def peak_bytes(*arguments: object) -> int:
    command = [sys.executable, "-m", "megalith", "convert", *map(str, arguments)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(scratch: Path) -> int:
    # In a process of its own, because a child's peak counts its parent's.
    for write, name in ((write_checkpoint, "megatron"), (write_mixtral, "mixtral")):
        writer = multiprocessing.get_context("spawn").Process(target=write, args=(scratch / name,))
        writer.start()
        writer.join()
    steps = [("megatron", "megalith"), ("megalith", "model.nemo"), ("model.nemo", "hf", "--to", "hf")]
    steps += [("mixtral", "experts"), ("experts", "mixtral-again", "--to", "hf")]
    ratios = []
    for source, destination, *options in steps:
        began = time.perf_counter()
        peak = peak_bytes(scratch / source, scratch / destination, *options)
        size = (
            (
                scratch
                / ("experts" if "experts" in (source, destination) else "megalith")
                / "model.safetensors"
            )
            .stat()
            .st_size
        )
        ratios.append(peak / size)
        print(
            f"{source} to {destination}: peak {peak / 1e9:.2f} GB, {ratios[-1]:.2f} x the weights' "
            f"{size / 1e9:.2f} GB, in {time.perf_counter() - began:.0f} s"
        )
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        sys.exit(main(Path(folder)))
