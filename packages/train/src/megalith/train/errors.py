"""The error type for a user's mistakes, and the collecting of several mistakes into one message."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Self

# The native field for each name by which the data library's messages call a setting.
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
_IN_BACKTICKS = re.compile(r"`([\w.-]+)`")
# A native field is one of the config's top-level values, or a dotted name in one of its sections.
_NATIVE_FIELD = re.compile(
    r"version|run_dir|seed|init_from|init_hparams|callbacks|plugin_path"
    r"|(model|lora|teacher|tokenizer|data|batch|duration|optimizer|schedule|precision|hardware|parallel|memory|validation"
    r"|checkpoint|log)(\.\w+)+"
)


class Problem(NamedTuple):
    """Describes one mistake."""

    text: str
    keys: tuple[str, ...] = ()
    """The native fields that cause the mistake, or that would correct it."""
    is_certain: bool = False
    """Whether it is a mistake whatever the other settings are."""

    @classmethod
    def of(cls, template: str, *, is_certain: bool = False) -> Self:
        """Returns the problem with this text. Its keys are the native fields that the text has in backticks."""
        text = _IN_BACKTICKS.sub(lambda name: f"`{_LIBRARY_NAMES.get(name[1], name[1])}`", template)
        keys = dict.fromkeys(filter(_NATIVE_FIELD.fullmatch, _IN_BACKTICKS.findall(text)))
        return cls(text, tuple(keys), is_certain)

    def spelled(self, spellings: Mapping[str, str]) -> Self:
        """Returns the problem with each of its keys written as the user's dialect spells it."""
        text = self.text
        for key in self.keys:
            text = text.replace(f"`{key}`", spellings.get(key, key))
        return self._replace(text=text)


class TrainError(ValueError):
    """Reports mistakes in the settings, or in the files or plug-ins that they name. A plug-in may raise it too."""

    is_user_error = True

    def __init__(self, *problems: str | Problem) -> None:
        self.problems = list(dict.fromkeys(Problem.of(p) if isinstance(p, str) else p for p in problems))
        super().__init__(*self.problems)

    @property
    def keys(self) -> list[str]:
        """Returns the native fields that the problems name, whichever dialect the message is in."""
        return list(dict.fromkeys(key for problem in self.problems for key in problem.keys))

    def spelled(self, spellings: Mapping[str, str]) -> Self:
        """Returns the same error with each native field written as the user's dialect spells it."""
        return type(self)(*(problem.spelled(spellings) for problem in self.problems))

    def __str__(self) -> str:
        heading = [f"{len(self.problems)} problems in the settings:"] * (len(self.problems) > 1)
        return "\n  - ".join(heading + [problem.text for problem in self.problems])


def raise_all(problems: Iterable[str | Problem]) -> None:
    """Raises one error with all the problems, if there are any, so that a user need not find them one run at a time."""
    if found := list(problems):
        raise TrainError(*found)


def is_user_error(error: BaseException) -> bool:
    """Returns whether an error reports a user's mistake. The libraries share no base class, so each marks its own."""
    return getattr(error, "is_user_error", False)


def first_line(error: BaseException) -> str:
    """Returns the start of an error's message, for quoting inside one line."""
    text = (
        str(error).strip().replace(":\n", ": ")
    )  # The compiler's errors give their cause on the second line.
    return text.partition("\n")[0][:200] or type(error).__name__


class Problems:
    """Collects the mistakes that independent checks find, so that they are reported together."""

    def __init__(self) -> None:
        self._errors: list[Exception] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Catches a user's mistake that the block raises, and keeps it for `raise_any`."""
        try:
            yield
        except Exception as error:
            if not is_user_error(error):
                raise
            self._errors.append(error)

    def extend(self, other: "Problems") -> None:
        """Adds the mistakes that another collection has noted."""
        self._errors += other._errors

    def raise_any(self) -> None:
        """Raises the mistakes that have been noted, if there are any."""
        if len(self._errors) == 1:
            raise self._errors[0]
        raise_all(problem for error in self._errors for problem in getattr(error, "problems", [str(error)]))


def nearest(name: str, known: Iterable[str], count: int = 1, least: float = 0.6) -> list[str]:
    """Returns the closest known spellings. The last part of a dotted name counts most, to find a misplaced key."""

    def leaf(key: str) -> str:
        return key.rpartition(".")[2].lstrip("-").replace("-", "_")

    def ratio(a: str, b: str) -> float:
        return difflib.SequenceMatcher(None, a, b).ratio()

    scores = {key: (3 * ratio(leaf(name), leaf(key)) + ratio(name, key)) / 4 for key in known}
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    return [key for key in ranked[:count] if scores[key] >= least]


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest known spelling, or an empty text if none is close."""
    return "".join(f" Did you mean {key}?" for key in nearest(name, known))
