"""What a column of class labels means as a whole. Training and scoring go by the same rules."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

NO_LABELS = ("-1", "-")
"""The labels by which datasets such as SNLI and GLUE say that a row has none."""

_RARE = 0.05
_SEPARATORS = (",", ";", "|", "+", "&", "/", " ")
_LIST_SEPARATORS = ",;|"
_DECIMAL_COMMA = re.compile(r"[-+]?([0-9]+),([0-9]+)")


def is_no_label(mark: str, counts: Mapping[str, int]) -> bool | None:
    """Returns whether one of `NO_LABELS` marks rows without a label, or None if only the user can tell.

    `counts` says how often each label occurs.
    """
    others = counts.keys() - {mark}
    if len(others) < 2:
        return False
    is_rare = counts[mark] < _RARE * sum(counts.values())
    on_a_scale = (
        "+" in others if mark == "-" else others == {"0", "1"} or any(name.startswith("-") for name in others)
    )
    if on_a_scale:
        return None if is_rare else False
    return True if is_rare else None


def joined_labels(labels: Collection[str]) -> str | None:
    """Returns a label that seems to be several in one cell, such as joy|anger or 8,20; or None.

    Its parts must be numbers, labels by themselves, or in other lists too. So a class may be called Sci/Tech.
    """
    numbers = [found for label in labels if (found := _DECIMAL_COMMA.fullmatch(label))]
    # No list has a class twice, or one with a leading zero or a sign; and some rows would have only one class.
    are_decimals = len(numbers) == len(labels) or any(
        one[1] == one[2] or re.match("0.", one[2]) or one[0][0] in "+-" for one in numbers
    )
    if are_decimals:
        return None
    for separator in _SEPARATORS:
        lists = {
            label: [part.strip() for part in label.split(separator)] for label in labels if separator in label
        }
        uses = Counter(part for parts in lists.values() for part in set(parts))
        for label, parts in lists.items():
            is_joined = all(part in labels for part in parts)
            if separator in _LIST_SEPARATORS:
                is_joined = any(part in labels for part in parts) or all(uses[part] > 1 for part in parts)
            if all(parts) and (is_joined or (separator != "/" and all(map(str.isdecimal, parts)))):
                return label
    return None
