"""Normalises weights, and cuts a dataset into train, validation and test ranges by them."""

import math
import re
from collections.abc import Sequence

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.dataset import IndexedDataset


def normalised(weights: Sequence[float], what: str) -> list[float]:
    """Returns the weights divided by their sum. `what` names them in an error."""
    if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
        raise DataError(f"The {what} are {list(weights)}. None may be negative, and one must be above 0.")
    total = 0.0
    for weight in weights:  # From Python 3.12 `sum` rounds differently, which could reorder samples.
        total += weight
    return [weight / total for weight in weights]


def split_ranges(weights: str | Sequence[float], count: int) -> tuple[range, range, range]:
    """Cuts `count` units into consecutive train, validation and test ranges, as NeMo 1.16 does.

    `weights` is like "969,30,1" or "0.8/0.1/0.1"; missing ones are 0. A range may be empty.
    """
    advice = "Give `split` up to three weights, for training, validation and test, such as 969,30,1."
    try:
        numbers = [
            float(part) for part in (re.split("[,/]", weights) if isinstance(weights, str) else weights)
        ]
    except ValueError:
        raise DataError(f"The split {weights!r} is not a list of numbers. {advice}") from None
    if len(numbers) > 3:
        raise DataError(f"The split {weights!r} has {len(numbers)} parts. {advice}")
    fractions = normalised(numbers, "split's weights") + [0.0] * (3 - len(numbers))
    sizes = [round(fraction * count) for fraction in fractions]
    # Training absorbs the rounding error, unless it has no weight or too few units to give.
    first = next(part for part, fraction in enumerate(fractions) if fraction)
    sizes[first] = max(0, sizes[first] + count - sum(sizes))
    train_end, validation_end = sizes[0], min(count, sizes[0] + sizes[1])
    return range(train_end), range(train_end, validation_end), range(validation_end, count)


def check_split(dataset: IndexedDataset, split: range, count: int, unit: str) -> None:
    """Refuses a split that is empty or does not lie within the dataset's `count` units."""
    if not split:
        raise DataError(
            f"{dataset.prefix}: this split has none of the dataset's {count:,} {unit}. "
            "Give it a larger weight in `split`, or add data."
        )
    if split.step != 1 or split.start < 0 or split.stop > count:
        raise DataError(f"{dataset.prefix}: {split} is not a consecutive part of its {count:,} {unit}.")
