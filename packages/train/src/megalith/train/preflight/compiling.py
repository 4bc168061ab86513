"""Chooses whether to compile the model. Compiling takes half a minute or more, which only a long run earns back."""

import logging

from megalith.models import missing_tool
from megalith.train.interfaces.data import Order, Samples
from megalith.train.interfaces.joint_loss import JointSamples
from megalith.train.preflight.review import Review

logger = logging.getLogger("megalith.train")

# On an H100, compiling took 20 to 60 s and saved about a fifth of a step that was replayed as a graph.
SHORTEST_COMPILED_SECONDS = 300
# What an H100 sustains without the compiler, and the least that a block's kernels take however few the tokens are.
_FLOPS = 3e14
_BLOCK_SECONDS = 4e-4


def choose_compile(review: Review, samples: Samples, order: Order) -> bool:
    """Returns `hardware.compile` if it is settled. Otherwise a resume keeps its choice, and a long run compiles."""
    config, hardware = review.config, review.config.hardware
    if hardware.compile is not None:
        return hardware.compile
    if getattr(config.precision, "fp8", False):
        compiles = True  # Unfused, FP8's casts take longer than its products save.
    elif review.resumed:
        compiles = bool(review.resumed.config["hardware"]["compile"])
    else:
        compiles = _estimated_seconds(review, samples, order) >= SHORTEST_COMPILED_SECONDS
    if compiles and hardware.compile_backend == "inductor" and (missing := missing_tool(review.devices.kind)):
        logger.warning(f"The model is not compiled, and trains more slowly, since {missing}.")
        return False
    return compiles


def _estimated_seconds(review: Review, samples: Samples, order: Order) -> float:
    """Returns roughly how long the run would take on H100s without the compiler."""
    config, count = review.config, review.timeline.total_samples
    flops = 6.0 * review.parameter_count * review.task.sample_length
    if "data" not in config.plugins:
        # Fine-tuning rows are often far shorter than the longest that is allowed, so this counts a real batch.
        indices, _ = order.take(review.progress.data_position, config.batch.micro_size)
        if isinstance(samples, JointSamples):
            batch = samples.joint_batch(indices, 1).micro_batch(0)
        else:
            batch = samples.batch(indices)
        flops = (review.spec.flops(review.spec.prepare(batch).work) or 0) / len(indices)
    block_passes = review.block_count * count / config.batch.micro_size
    return max(flops * count / _FLOPS, block_passes * _BLOCK_SECONDS) / review.devices.ranks
