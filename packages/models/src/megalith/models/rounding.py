"""Rounds a prepared batch up to one of a few sizes, so that one CUDA graph can serve many batches.

A rounded batch is an ordinary packed batch with filler sequences after the real ones. They have no labels, and no real
token attends to them, so they add nothing to any loss, gradient or statistic. Real sequences and tokens keep their
numbers. The size depends on the batch alone, so a resumed run rounds as an unbroken one does.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .config import ModelConfig
from .packing import Packing

# A GPU's matrix products work on tiles of about this many rows, so finer steps would save no time.
_SMALLEST_TOKEN_STEP = 128
_SMALLEST_WIDTH = 64
# Labels are rounded to fifths of the tokens, since a ladder of their own would multiply the number of sizes.
_LABEL_SHARES, _LABEL_MULTIPLE = 5, 32


class Filler(NamedTuple):
    """Says how an input grows along its first dimension when its batch is rounded."""

    axis: Literal["tokens", "rows", "labels", "own"]
    """What the input has an entry for: each token, sequence or predicted position. "own" is any other count."""
    value: float = 0
    """The value of the added entries."""


_FILLERS = {
    "tokens": Filler("tokens"),
    "token_types": Filler("tokens"),
    "positions": Filler("tokens"),
    "labelled": Filler("rows"),
    "prefix_owners": Filler("own", -1),
    "firsts": Filler("rows"),
    "sentence_labels": Filler("rows", -1),
}


def round_inputs(
    config: ModelConfig,
    inputs: Mapping[str, Tensor],
    *,
    whole_length: int | None = None,
    fillers: Mapping[str, Filler] = {},
) -> dict[str, Tensor]:
    """Returns the inputs that `prepare_batch` made, with filler. The model gives the same sums and gradients for both.

    A batch whose sequences all have `whole_length` tokens, as in pretraining, gets no filler sequences. `fillers`
    describes any inputs that the caller has added; those that it does not name stay as they are.
    """
    rounded, rows = dict(inputs), len(inputs["real"])
    sides = [prefix for prefix in ("", "decoder_") if f"{prefix}real" in inputs]
    exact = [Packing(inputs[f"{prefix}real"], inputs[f"{prefix}slots"]) for prefix in sides]
    is_whole = len(exact) == 1 and exact[0].is_full() and exact[0].real.shape[1] == whole_length
    # Only rows that have no positions of their own are bound by the model's.
    limit = None if "prefix_owners" in inputs else config.position_limit
    packings = exact if is_whole else _with_filler_rows(exact, limit, whole_length)
    for prefix, packing in zip(sides, packings, strict=True):
        rounded[f"{prefix}real"], rounded[f"{prefix}slots"] = packing
    if "decoder_tokens" in inputs:
        rounded["decoder_tokens"] = _extend(inputs["decoder_tokens"], len(packings[-1].slots), 0)
    if "document_starts" in inputs:
        starts = torch.cat([inputs["document_starts"], packings[0].starts()[rows + 1 :]])
        rounded["document_starts"] = _extend(starts, _power_of_two(len(starts) - 1) + 1, int(starts[-1]))

    axis, head = _predicted_axis(config), getattr(config, "head", None)
    rounded |= _round_predicted(inputs, packings[-1], axis, bool(head and head.pools_all_tokens))
    sizes = {
        "tokens": len(packings[0].slots),
        "rows": len(packings[0].real),
        "labels": len(rounded["predicted"]),
    }
    no_label = math.nan if inputs["labels"].is_floating_point() else -1
    labels = Filler("labels" if axis == "labels" else "rows", no_label)
    for name, filler in {**_FILLERS, "labels": labels, **fillers}.items():
        if name in rounded:
            size = sizes.get(filler.axis) or _round_up(len(rounded[name]), steps=2)
            rounded[name] = _extend(rounded[name], size, filler.value)
    return rounded


def _predicted_axis(config: ModelConfig) -> str:
    """Returns what the model's head reads: one state of each sequence, every token, or the labelled tokens."""
    head = getattr(config, "head", None)
    if head is None or head.kind == "tagging":
        return "labels"
    return "tokens" if head.kind == "spans" else "rows"


def _with_filler_rows(
    packings: list[Packing], position_limit: int | None, longest: int | None
) -> list[Packing]:
    """Returns each packing with rounded numbers of tokens and columns, and all with the same rounded number of rows."""
    rows = len(packings[0].real)
    widths = [max(_power_of_two(packing.real.shape[1]), _SMALLEST_WIDTH) for packing in packings]
    # Filler rows are no longer than a sample may be, so a teacher with more positions gets the same ones.
    rooms = [min(width // 2, longest or width, position_limit or width) for width in widths]
    widths = [min(width, position_limit or width) for width in widths]
    # Each filler row needs a token, and together they must have room for a whole step between two sizes.
    added = _round_up(rows, steps=4) - rows + 1
    while True:
        totals = [_round_up(len(packing.slots) + added, 8, _SMALLEST_TOKEN_STEP) for packing in packings]
        steps = [_step(total, 8, _SMALLEST_TOKEN_STEP) for total in totals]
        spare = max(-(-step // max(room - 1, 1)) for step, room in zip(steps, rooms, strict=True))
        if (needed := _round_up(rows, steps=4) - rows + spare) <= added:
            break
        added = needed
    rounded = []
    for packing, total, width in zip(packings, totals, widths, strict=True):
        each, rest = divmod(total - len(packing.slots), added)
        lengths = torch.cat([packing.real.sum(1), each + (torch.arange(added) < rest)])
        rounded.append(Packing.from_lengths(lengths, min(width, total)))
    return rounded


def _round_predicted(
    inputs: Mapping[str, Tensor], packing: Packing, axis: str, pools_all: bool
) -> dict[str, Tensor]:
    """Returns `predicted` for the rounded `packing` and, for an encoder, the tokens that its last block computes."""
    predicted, tokens = inputs["predicted"], len(packing.slots)
    filler_firsts = packing.starts()[len(inputs["real"]) : -1].long()
    selected = inputs.get("selected")
    needed = len(predicted) if selected is None else len(selected) + len(filler_firsts)
    size = {"tokens": tokens, "rows": len(packing.real), "labels": _share_of(tokens, needed)}[axis]

    # Added entries point at filler tokens, so that whatever sums them by sequence leaves the real sequences alone.
    places = predicted if selected is None else selected[predicted]
    if axis == "tokens":
        places = torch.arange(tokens)
    elif axis == "rows":
        places = torch.cat([places, filler_firsts])
    else:
        places = _extend(places, size, int(filler_firsts[-1]) if len(filler_firsts) else 0)
    if selected is None:
        return {"predicted": places}

    is_selected = torch.zeros(tokens, dtype=torch.bool).index_fill_(
        0, torch.cat([selected, filler_firsts]), True
    )
    is_selected |= ((~is_selected).cumsum(0) <= size - needed) | pools_all
    numbers = is_selected.cumsum(0) - 1
    width = 1 if axis == "rows" and not pools_all else packing.real.shape[1]
    selection = Packing.from_lengths(packing.pad(is_selected).sum(1), width)
    rounded = {
        "predicted": numbers[places],
        "selected": is_selected.nonzero().squeeze(1),
        "selected_real": selection.real,
        "selected_slots": selection.slots,
    }
    return rounded | ({"firsts": numbers[selected[inputs["firsts"]]]} if "firsts" in inputs else {})


def _share_of(tokens: int, needed: int) -> int:
    """Returns the smallest of a few shares of `tokens` that is at least `needed`."""
    step = -(-tokens // (_LABEL_SHARES * _LABEL_MULTIPLE)) * _LABEL_MULTIPLE
    return min(tokens, max(1, -(-needed // step)) * step)


def _step(count: int, steps: int, smallest: int = 1) -> int:
    """Returns the distance between sizes around `count`, when each doubling is cut into so many steps."""
    return max(_power_of_two(count) // (2 * steps), smallest)


def _round_up(count: int, steps: int, smallest: int = 1) -> int:
    step = _step(count, steps, smallest)
    return -(-count // step) * step


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _extend(values: Tensor, size: int, value: float) -> Tensor:
    """Pads `values` with `value` along the first dimension, up to `size`."""
    if len(values) == size:
        return values
    return torch.cat([values, values.new_full((size - len(values), *values.shape[1:]), value)])
