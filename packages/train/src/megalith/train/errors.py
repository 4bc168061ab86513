"""The package's one error type, and the collecting of several problems into one."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Self

from megalith.train.config.fields import native_fields

# What the data library calls a setting, and the native field that gives it.
_LIBRARY_NAMES = {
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
_SLOT = re.compile(r"`([\w.-]+)`")


class Problem(NamedTuple):
    """One mistake."""

    text: str
    keys: tuple[str, ...] = ()
    """The native fields that it is about, or that mend it."""
    is_certain: bool = False
    """Whether it stands whatever the other settings are."""

    @classmethod
    def of(cls, template: str, *, is_certain: bool = False) -> Self:
        """A field in backticks is a slot, which `spelled` fills."""
        text = _SLOT.sub(lambda slot: f"`{_LIBRARY_NAMES.get(slot[1], slot[1])}`", template)
        keys = dict.fromkeys(key for key in _SLOT.findall(text) if key in native_fields())
        return cls(text, tuple(keys), is_certain)

    def spelled(self, spellings: Mapping[str, str]) -> Self:
        """With each key as the user's dialect has it."""
        text = self.text
        for key in self.keys:
            text = text.replace(f"`{key}`", spellings.get(key, key))
        return self._replace(text=text)


class TrainError(ValueError):
    """Mistakes in the settings, or in the files or plug-ins that they name. A plug-in may raise it with a text."""

    is_user_error = True

    def __init__(self, *problems: str | Problem) -> None:
        self.problems = list(dict.fromkeys(Problem.of(p) if isinstance(p, str) else p for p in problems))
        super().__init__(*self.problems)

    @property
    def keys(self) -> list[str]:
        """The native fields that the problems name, whichever dialect the message is in."""
        return list(dict.fromkeys(key for problem in self.problems for key in problem.keys))

    def spelled(self, spellings: Mapping[str, str]) -> Self:
        return type(self)(*(problem.spelled(spellings) for problem in self.problems))

    def __str__(self) -> str:
        heading = [f"{len(self.problems)} problems in the settings:"] * (len(self.problems) > 1)
        return "\n  - ".join(heading + [problem.text for problem in self.problems])


def raise_all(problems: Iterable[str | Problem]) -> None:
    """Reports every problem in one message, so that a user need not find them one run at a time."""
    if found := list(problems):
        raise TrainError(*found)


def is_user_error(error: BaseException) -> bool:
    """The libraries share no base class, so each marks its own error type."""
    return getattr(error, "is_user_error", False)


class Problems:
    """Runs checks that do not depend on each other, and reports all that they find at once."""

    def __init__(self) -> None:
        self._errors: list[Exception] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        """A user's mistake ends the block, and is kept for `raise_any`."""
        try:
            yield
        except Exception as error:
            if not is_user_error(error):
                raise
            self._errors.append(error)

    def raise_any(self) -> None:
        if len(self._errors) == 1:
            raise self._errors[0]
        raise_all(problem for error in self._errors for problem in getattr(error, "problems", [str(error)]))


def nearest(name: str, known: Iterable[str], count: int = 1, least: float = 0.6) -> list[str]:
    """The closest known spellings. The last part of a dotted name counts most, to find a misplaced key."""

    def leaf(key: str) -> str:
        return key.rpartition(".")[2].lstrip("-").replace("-", "_")

    def ratio(a: str, b: str) -> float:
        return difflib.SequenceMatcher(None, a, b).ratio()

    scores = {key: (3 * ratio(leaf(name), leaf(key)) + ratio(name, key)) / 4 for key in known}
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    return [key for key in ranked[:count] if scores[key] >= least]


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no spelling is near."""
    return "".join(f" Did you mean {key}?" for key in nearest(name, known))
