"""Translations and advice that NeMo's keys and Megatron's flags share."""

import re
from collections.abc import Mapping
from typing import Any

from megalith.models import MEGATRON_ACTIVATIONS
from megalith.train.dialects.option import Rule

FUSED_BY_TORCH = "Kernels are chosen and fused by PyTorch's attention and compiler."
BLOCKWISE_REDUCTION = "Gradients are always reduced block by block, while backward runs."
TRUE_VOCABULARY = "The vocabulary is stored at its true size, and padded only inside the loss."
SAME_INITIALISATION = "Initial weights depend on the seed alone, wherever they are made."
TOGETHER = "PyTorch's distributed engine orders and overlaps the transfers."
OWN_STAGES = "Layers are divided evenly among the stages, and no layout changes the result."
OWN_CHECKPOINTS = (
    "Checkpoints are PyTorch distributed checkpoints: whole, checksummed, and written by all ranks."
)
OWN_LOGS = "The run logs its own rows, to metrics.jsonl and to TensorBoard or Weights & Biases."
OWN_MEMORY = "Memory and garbage collection are left to PyTorch and Python."
OWN_RECOVERY = "A run saves on SIGTERM, ends when a rank fails, and resumes when it is started again."
ONLY_MEMORY = "It only saves memory by lowering precision, which the run does not do."
FP8_RECIPE = (
    "It only configures Transformer Engine's FP8. Megalith's has one recipe: e4m3 with a scale for each token and no "
    "history, and attention, the weights' gradients and communication without FP8."
)
SAME_PAIRS = "It only changes which channels are rotated as a pair, and all start from the same distribution."
SCALING_CANCELS = "It cancels out, and fused attention already keeps its softmax in fp32."

# For each of Megatron's names for an activation, this has our name and whether it is gated.
ACTIVATIONS = {
    **MEGATRON_ACTIVATIONS,
    "relu": ("relu", False),
    **{f"fast-{name}": meaning for name, meaning in MEGATRON_ACTIVATIONS.items() if name.endswith("glu")},
}
POSITIONS = {
    "learned_absolute": "learned",
    "rope": "rotary",
    "relative": "relative",
    "alibi": "alibi",
    "none": "none",
}
BALANCING = {f"{scope}aux_loss": dict[str, Any]() for scope in ("", "seq_", "global_")} | {
    "none": {"model.moe.balance_weight": 0}
}
MEGATRON_EXPERTS = {"model.moe.every": 1, "model.moe.top_k": 2, "model.moe.balance_weight": 0}
PRECISIONS = {
    **dict.fromkeys(("32", "32-true", "fp32"), "fp32"),
    **dict.fromkeys(("16", "16-mixed", "16-true", "fp16"), "fp16"),
    **dict.fromkeys(("bf16", "bf16-mixed", "bf16-true"), "bf16"),
}
# An index tells its own format, and `megalith preprocess` writes mmap whichever is asked for.
FORMATS = {"infer": "infer", "mmap": "mmap", "lazy": "infer", "cached": "infer"}


def blend(part: str = "") -> Rule:
    """Returns the rule for a list of datasets: one prefix, several, or a weight before each.

    `part` is the start of the fields' names: "validation_", "test_", or empty for training.
    """

    def rule(value: Any, _: Mapping[str, Any]) -> dict[str, Any]:
        """Translates a list of datasets, with or without a weight before each."""
        entries = value if isinstance(value, list) else [value]
        if len(entries) == 1 or not any(map(_is_number, entries)):
            return {f"data.{part}prefixes": entries}
        if len(entries) % 2 or not all(map(_is_number, entries[::2])):
            raise ValueError("give one dataset, or a weight before each dataset")
        return {f"data.{part}weights": [*map(float, entries[::2])], f"data.{part}prefixes": entries[1::2]}

    return rule


def split(value: Any) -> str:
    """Returns a list of numbers with commas between them. Slashes, spaces and stray quotes separate them too."""
    return ",".join(
        re.findall(r"[^\s,/'\"\[\]]+", " ".join(map(str, value)) if isinstance(value, list) else str(value))
    )


def window(value: Any) -> int | None:
    """Returns the size of a sliding window that upstream gives as the tokens to the left and to the right."""
    left, right = map(int, split(value).strip("()").split(","))
    if right > 0:
        raise ValueError("a window reaches no later token; make its second number 0")
    return left + 1 if left >= 0 else None


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (ValueError, TypeError):
        return False
    return True


def limit(value: Any) -> Any:
    """Returns None for -1, which is how Lightning writes "no limit", and otherwise the value."""
    return None if value == -1 else value


def negate(value: Any) -> bool:
    """Returns the opposite of a true or false value, for a key that says the opposite of its field."""
    return not truth(value)


def truth(value: Any) -> bool:
    """Returns a true or false value. Raises for text such as "no", which Python would take as true."""
    if value not in (True, False):
        raise ValueError("use true or false")
    return bool(value)
