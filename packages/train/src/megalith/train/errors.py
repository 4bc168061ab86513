"""The package's one error type."""

import difflib
import re
from collections.abc import Iterable

# What the data library's messages call a setting, and the native field that gives it.
_FIELDS = {
    "--tokenizer": "tokenizer.source",
    "binary_head": "model.sentence_head_layers",
    "decoder_length": "data.decoder_length",
    "extra_ids": "tokenizer.extra_ids",
    "impl": "data.format",
    "masked_lm_prob": "data.mask_probability",
    "max_source_length": "data.train.max_source_length",
    "max_target_length": "data.train.max_target_length",
    "cache_dir": "data.cache_dir",
    "probabilities": "data.probabilities",
    "seq_length": "data.seq_length",
    "split": "data.split",
    "token_types": "model.token_types",
}


class TrainError(ValueError):
    """A mistake in the settings or the files that they name.

    Messages put native fields in backticks; `Settings.respell` turns them into the user's own dialect.
    """

    is_user_error = True


def with_native_fields(message: str) -> str:
    return re.sub(r"`([\w-]+)`", lambda match: f"`{_FIELDS.get(match[1], match[1])}`", message)


def raise_all(problems: list[str]) -> None:
    """Reports every problem in one message, so that a user need not find them one run at a time."""
    unique = list(dict.fromkeys(problems))
    if len(unique) == 1:
        raise TrainError(unique[0])
    if unique:
        raise TrainError("\n  - ".join([f"{len(unique)} problems in the settings:", *unique]))


def nearest(name: str, known: Iterable[str], count: int = 1) -> list[str]:
    """The closest known spellings. The last part of a dotted name counts most, to find a misplaced key."""

    def leaf(key: str) -> str:
        return key.rpartition(".")[2].lstrip("-").replace("-", "_")

    def ratio(a: str, b: str) -> float:
        return difflib.SequenceMatcher(None, a, b).ratio()

    scores = {key: (3 * ratio(leaf(name), leaf(key)) + ratio(name, key)) / 4 for key in known}
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    return [key for key in ranked[:count] if scores[key] >= 0.6]


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no spelling is near."""
    return "".join(f" Did you mean {key}?" for key in nearest(name, known))
