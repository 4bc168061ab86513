"""What the trainer needs from any workload."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from megalith.eval import Scorer
from megalith.indexed_data import SampleSource, TokenizerRecord
from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer, TokenizerError, build_tokenizer, changed_ids, load_tokenizer
from megalith.train.config.data import TokenizerConfig
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.storage.checkpoints import Checkpoint, DataFile
from megalith.train.storage.pretrained import Pretrained
from megalith.train.storage.prompts import PromptFormat

Part = Literal["validation", "test"]
LOSS_PREFIX = {"validation": "val", "test": "test"}


class Order(Protocol):
    def take(self, position: int, size: int) -> tuple[np.ndarray, int]:
        """The indices of the batch at a position, and the next position."""


@dataclass(frozen=True)
class Scoring:
    """How an evaluation set is decoded and scored. The texts are indexed like its samples."""

    scorer: Scorer
    inputs: Sequence[str]
    labels: Sequence[str]
    prompts: PromptFormat
    predictions_file: Path | None


@dataclass(frozen=True)
class EvalSet:
    source: SampleSource
    indices: np.ndarray
    """The samples to evaluate, each once, in rising order."""
    micro_size: int
    global_size: int
    digest: str
    """Of what it holds and how it is scored. Scores under different digests cannot be compared."""
    name: str | None = None
    scoring: Scoring | None = None


class Portion(NamedTuple):
    """What one corpus gives to one split."""

    name: str
    samples: int
    """In one pass."""
    share: float
    """Of the samples that are drawn from the split."""
    documents: int | None = None
    tokens: int | None = None


class Task(ABC):
    """Picklable: it is built and checked once, and then sent to the ranks."""

    model: ModelConfig
    """With its vocabulary size filled in."""
    tokenizer: Tokenizer | None
    prompts: PromptFormat | None = None
    sample_length: int
    """The most tokens of one sample that count towards the throughput."""
    counts_target_tokens = False
    """Whether a decoder's own tokens count towards the throughput."""

    files: list[DataFile]
    """What it trains on."""
    sentence_task: Literal["order", "next"] | None = None
    """What a BERT's sentence labels say: that the parts are swapped, or that the second is from elsewhere."""

    def identity(self) -> dict[str, str | None]:
        """What a model that is trained here takes its ids and its sentence labels to mean."""
        return {
            "tokenizer": self.tokenizer.fingerprint if self.tokenizer else None,
            "sentence_task": self.sentence_task,
        }

    @abstractmethod
    def order_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Of some dotted fields, those that decide which text a data position stands for, as far as they do."""

    def departs_from_first_release(self) -> bool:
        """Whether that release, which misread some data, drew other samples from these files."""
        return False

    def trained_tokens(self, earlier: Checkpoint | None) -> dict[str, int]:
        """As in a checkpoint, for this run and the earlier one that it resumes. Raises if it would score those."""
        return {}

    @abstractmethod
    def epoch_length(self) -> int:
        """Samples in one pass over the training data."""

    @abstractmethod
    def training_samples(self, requests: Sequence[int]) -> tuple[SampleSource, Order]:
        """`requests` are the sizes of the run's segments, for a task that makes samples to order."""

    def check_training_data(self) -> None:  # noqa: B027
        """Raises what `training_samples` would, and is not yet known from opening the task."""

    def eval_sets(self, part: Part) -> list[EvalSet]:
        return []

    @abstractmethod
    def training_portions(self) -> list[Portion]: ...

    def eval_portions(self, part: Part, sets: list[EvalSet]) -> list[Portion]:
        drawn = sum(len(eval_set.indices) for eval_set in sets)
        return [Portion(str(one.name), len(one.source), len(one.indices) / drawn) for one in sets]

    @abstractmethod
    def tokenizer_evidence(self) -> str:
        """How far the data is known to suit the tokenizer."""


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def pretrained(config: RunConfig) -> Pretrained:
    assert config.init_from is not None
    return Pretrained(config.init_from, config.init_hparams)


def open_tokenizer(config: RunConfig, resumed: Checkpoint | None = None) -> Tokenizer:
    if tokenizer := find_tokenizer(config, resumed):
        return tokenizer
    if config.init_from is None:
        raise TrainError("there is no tokenizer: set `tokenizer.type` or `tokenizer.source`.")
    return pretrained(config).tokenizer()  # Which says why it has none.


def find_tokenizer(config: RunConfig, resumed: Checkpoint | None) -> Tokenizer | None:
    """The checkpoint's, unless the settings name one with other ids; else theirs; else the pretrained model's."""
    saved = Pretrained(resumed.path).find_tokenizer() if resumed else None
    if config.tokenizer is None:
        return pretrained(config).find_tokenizer() if config.init_from and not resumed else saved
    try:
        named = _named_tokenizer(config.tokenizer)
    except TokenizerError:
        if saved and resumed and resumed.config["tokenizer"] == config.tokenizer.model_dump(mode="json"):
            return saved
        raise
    return (
        saved if saved and saved.vocab_size >= named.vocab_size and not changed_ids(named, saved) else named
    )


def _named_tokenizer(chosen: TokenizerConfig) -> Tokenizer:
    if chosen.source is not None:
        return load_tokenizer(chosen.source)
    files = {"vocab_file": chosen.vocab_file, "merge_file": chosen.merge_file, "model": chosen.model}
    return build_tokenizer(str(chosen.type), extra_ids=chosen.extra_ids, **files)


def evidence(records: Sequence[TokenizerRecord | None]) -> str:
    """For data whose records, where it has any, have been compared with the tokenizer."""
    if all(records):
        return "it made the data"
    return f"the sampled ids fit it, but {'some of ' * any(records)}the data does not record its own"


def with_vocabulary(config: RunConfig, tokenizer: Tokenizer, *, may_grow: bool = False) -> ModelConfig:
    """The model, with a row for each token. A pretrained one grows to that size."""
    model = config.model
    is_fixed = not (may_grow or config.init_from)
    if is_fixed and model.vocab_size and model.vocab_size < tokenizer.vocab_size:
        raise TrainError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, but `model.vocab_size` is {model.vocab_size:,}; "
            "raise that, or leave it out."
        )
    return model.model_copy(update={"vocab_size": max(model.vocab_size or 0, tokenizer.vocab_size)})


def check_length(model: ModelConfig, length: int, field: str) -> None:
    if model.position_limit is not None and length > model.position_limit:
        raise TrainError(
            f"`{field}` ({length}) is above `model.max_positions` ({model.position_limit}); "
            "lower the first or raise the second."
        )


def eval_limits(config: RunConfig, part: Part) -> tuple[int | None, float]:
    """The most batches, and the share of the data."""
    limits = config.validation
    return (
        (limits.batches, limits.fraction)
        if part == "validation"
        else (limits.test_batches, limits.test_fraction)
    )


def eval_count(config: RunConfig, part: Part, available: int, global_size: int, drop_last: bool) -> int:
    """How many of the available samples to evaluate. Less than one batch is never dropped."""
    batches, fraction = eval_limits(config, part)
    count = max(1, int(available * fraction))
    if batches is not None:
        count = min(count, batches * global_size)
    return count - count % global_size if drop_last and count > global_size else count


def metric_names(part: Part, sets: list[EvalSet]) -> list[str]:
    """The main values that evaluating these sets will log."""
    names = [f"{LOSS_PREFIX[part]}_loss"] if sets else []
    for eval_set in sets:
        if eval_set.scoring:
            keys = ("loss", eval_set.scoring.scorer.name, *eval_set.scoring.scorer.keys)
            names += [f"{part}_{key}{suffix}" for key in keys for suffix in ("", f"_{eval_set.name}")]
    return list(dict.fromkeys(names))
