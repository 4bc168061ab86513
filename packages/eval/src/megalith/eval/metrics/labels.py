"""Decides what a column of class labels means. Training and scoring both go by these rules."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

_MARKS = ("-1", "-")
NO_LABELS = (*_MARKS, "-100", "NA", "N/A", "nan", "NaN", "null", "None")
"""The labels that may mark a row without one, as -1 does in GLUE. All but -1 and - do so only among numbers."""

_INDICATORS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_RARE = 0.05
_LIST_SEPARATORS = (",", ";", "|", "、", "，", "；")
_WORD_SEPARATORS = ("+", "&", "/", " ")
_DECIMAL_COMMA = re.compile(r"([-+]?[0-9]+),([0-9]+)")
_NO_CLASS_NAME = re.compile(r"|-1?|none|n/?a|unknown|un_?labell?ed|no[ _]label", re.IGNORECASE)


def is_no_label(mark: str, counts: Mapping[str, int], classes: int = 0) -> bool | None:
    """Returns whether one of `NO_LABELS` marks rows without a label, or None if only the user can tell.

    `counts` says how often each label occurs. `classes` is the number of classes, if they are known and lack the mark.
    """
    others = counts.keys() - {mark}
    if mark not in _MARKS and not all(name.lstrip("-").isdecimal() for name in others - set(NO_LABELS)):
        return False
    if classes and len(others) in (0, classes):
        return True
    if len(others) < 2:
        return False
    is_rare = counts[mark] < _RARE * sum(counts.values())
    # Beside +, or beside 0 and 1 or other negative numbers, the mark may be a point on a scale.
    on_a_scale = {
        "-": "+" in others,
        "-1": others == {"0", "1"} or any(re.match("-[2-9]", name) for name in others),
    }
    if on_a_scale.get(mark):
        return None if is_rare and not classes else False
    return True if is_rare or classes else None


def names_a_class(number: str, name: str) -> bool:
    """Returns whether the name that a file has beside a class number is that of a class, and not "unlabeled"."""
    return bool(name) and not (number in NO_LABELS and _NO_CLASS_NAME.fullmatch(name))


def joined_labels(labels: Collection[str]) -> str | None:
    """Returns a label that seems to be several in one cell, such as joy|anger or 8,20; or None.

    Its parts must be numbers, labels by themselves, or in other lists too. So a class may be called Sci/Tech.
    """
    if _are_decimals(labels):
        return None
    bare = {label: label.strip("[]{}()'\" ") for label in labels}
    known = set(bare.values())
    for separator in (*_LIST_SEPARATORS, *_WORD_SEPARATORS):
        lists = {
            label: [part.strip("'\" ") for part in text.split(separator)]
            for label, text in bare.items()
            if separator in text
        }
        uses = Counter(part for parts in lists.values() for part in set(parts))
        for label, parts in lists.items():
            is_joined = all(part in known for part in parts)
            if separator in _LIST_SEPARATORS:
                is_joined = (
                    label[0] in "[{"
                    or any(part in known for part in parts)
                    or min(map(uses.__getitem__, parts)) > 1
                )
            if all(parts) and (is_joined or (separator != "/" and all(map(str.isdecimal, parts)))):
                return label
    return None


def split_labels(text: str, separator: str) -> list[str]:
    """Returns the labels of a text such as joy|fear or {'joy', 'fear'}. A space stands for any white space."""
    text = text.strip()
    is_bracketed = text[:1] + text[-1:] in ("[]", "{}", "()") and text.count(text[0]) == 1
    parts = (text[1:-1] if is_bracketed else text).split(separator.strip(" ") or None)
    return [label for part in parts if (label := part.strip().strip("'\"" * is_bracketed))]


def are_indicators(rows: Iterable[Sequence[object]]) -> bool:
    """Returns whether some rows' lists give 0 or 1 for each class, as in [0, 1, 1], and do not name classes."""
    patterns = set()
    for row in rows:
        patterns.add(pattern := tuple(map(indicator, row)))
        if None in pattern or len(pattern) < 2:
            return False
    # If every row is [0, 1], it has both of the classes 0 and 1.
    return len(set(map(len, patterns))) == 1 and patterns != {(False, True)}


def indicator(item: object) -> bool | None:
    """Returns whether an entry of such a list marks its class as present, or None if it is neither 0 nor 1."""
    return _INDICATORS.get(str(item).strip().lower())


def _are_decimals(labels: Collection[str]) -> bool:
    """Returns whether the commas are surely decimal: a list of classes has none twice, and few are out of order."""
    pairs = [found.groups() for label in labels if (found := _DECIMAL_COMMA.fullmatch(label))]
    if (
        not pairs
        or any(label.count(",") > 1 for label in labels)
        or any(re.match("0.", whole) for whole, _ in pairs)
    ):
        return False
    surely_decimal = sum(
        whole == part or whole[0] in "+-" or bool(re.match("0.", part)) for whole, part in pairs
    )
    falling = sum(float(whole) > float(part) for whole, part in pairs)
    return 10 * surely_decimal > len(pairs) > 1 or (
        surely_decimal + falling > 0 and len(pairs) == len(labels)
    )
