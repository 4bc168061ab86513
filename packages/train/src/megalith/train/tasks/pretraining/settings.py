"""The settings of pretraining on .bin/.idx datasets."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from megalith.models import ModelConfig
from megalith.train.config.registry import TASKS
from megalith.train.config.section import Section
from megalith.train.config.task_settings import CONTINUED_TRAINING, SampleShape, Strings, TaskData

_FIELD_PREFIXES = {"training": "", "validation": "validation_", "test": "test_"}
# The manual describes a field by the first task that has it, so this speaks for all of them.
_KIND_DESCRIPTION = (
    f"The task: {', '.join(TASKS)}, or module:Class for your own. indexed pretrains on .bin/.idx."
)


class PhaseConfig(Section):
    """Gives the weights of the datasets for one stretch of a run."""

    tokens: PositiveInt | None = None
    """How many tokens the phase lasts. The last phase has none, and runs to the end."""
    weights: list[NonNegativeFloat] | None = None
    """A weight for each of data.prefixes; null takes data.weights."""


class FimConfig(Section):
    """Turns on fill-in-the-middle, which teaches a GPT to write between a prefix and a suffix."""

    rate: float = Field(0.5, ge=0, le=1)
    """The share of documents that are cut into a prefix, a middle and a suffix."""
    spm_rate: float = Field(0.5, ge=0, le=1)
    """The share of those in which the suffix comes before the prefix."""
    prefix_token: str = "<fim_prefix>"
    """The token that marks the prefix. It is added if the tokenizer lacks it, as are the next two."""
    middle_token: str = "<fim_middle>"
    """The token that marks the middle."""
    suffix_token: str = "<fim_suffix>"
    """The token that marks the suffix."""
    eod_token: str | None = None
    """The token that ends a document; null is the tokenizer's own."""
    split_token: str | None = None
    """A token that separates a document's fragments, such as a repository's files, which are then cut one by one."""
    fragment_rate: float = Field(0.5, ge=0, le=1)
    """The share of a chosen document's fragments that are cut."""
    skip_prefix: str | None = None
    """Leave the documents and fragments that start with this text as they are."""

    @model_validator(mode="after")
    def _check_tokens(self) -> Self:
        """Refuses a fragment rate without a split token, and sentinel tokens that are not all different."""
        if self.split_token is None:
            self.refuse_changed("data.fim", ("fragment_rate",), "needs `data.fim.split_token` too")
        if len({self.prefix_token, self.middle_token, self.suffix_token}) < 3:
            raise ValueError(
                "`data.fim.prefix_token`, the middle's and the suffix's must be three different tokens"
            )
        return self


class IndexedData(TaskData):
    """The `data` section for pretraining on .bin/.idx datasets."""

    families_by_field: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "mask_probability": ("bert", "t5"),
        "validation_mask_probability": ("bert", "t5"),
        "whole_words": ("bert", "t5"),
        "short_probability": ("bert", "t5"),
        "decoder_length": ("t5",),
        "shuffle_documents": ("gpt",),
        "eod_mask_loss": ("gpt",),
        "fim": ("gpt",),
        "reset_position_ids": ("gpt",),
        "reset_attention_mask": ("gpt",),
    }
    predicts_tokens: ClassVar[bool] = True
    takes_teacher: ClassVar[bool] = True
    is_tokenized: ClassVar[bool] = True
    builds_indices: ClassVar[bool] = True

    kind: Literal["indexed"] = Field("indexed", description=_KIND_DESCRIPTION)
    prefixes: Strings | None = None
    """One or more datasets, each named without .bin or .idx. A name may be a URL, a folder or a glob pattern."""
    weights: list[NonNegativeFloat] | None = None
    """Each prefix's share of the samples; 0 excludes it. Null weighs them by their tokens."""
    phases: Annotated[list[PhaseConfig], Field(min_length=1)] | None = None
    """Weights that change during the run, such as [{tokens: 18e9, weights: [3, 1]}, {weights: [1, 3]}]."""
    split: str = "969,30,1"
    """Weights of the training, validation and test parts of each dataset, in file order."""
    validation_prefixes: Strings | None = None
    """Datasets of its own for validation. With these or the test's, `prefixes` are by default for training alone."""
    validation_weights: list[NonNegativeFloat] | None = None
    """Their shares of the samples."""
    test_prefixes: Strings | None = None
    """Datasets of its own for the test."""
    test_weights: list[NonNegativeFloat] | None = None
    """Their shares of the samples."""
    allow_overlap: bool = False
    """Validate or test on text that the run trains on. Otherwise such documents are left out."""
    mock: bool = False
    """Train on made-up documents that count upward, in place of any dataset: for trying settings and speed."""
    seq_length: PositiveInt
    """Tokens in a sample."""
    order: Literal["single", "cyclic"] = "single"
    """single: samples in the order of their (already shuffled) index. cyclic: shuffled again from the seed."""
    format: Literal["infer", "mmap", "lazy", "cached"] = "infer"
    """The index format to expect."""
    mmap: bool = False
    """Map the .bin files into memory, in place of ordinary reads. Cutting a mapped file short can kill the run."""
    warmup: bool = False
    """Read the files once at the start, to fill the page cache."""
    cache_dir: str | None = None
    """Where sample indices are kept; null is beside the data, or a user cache folder if that is read-only."""
    object_cache: str | None = None
    """A local folder for what is read from object storage; null is a user cache folder."""
    object_cache_gb: NonNegativeFloat = 16
    """The most gigabytes of tokens that it holds."""
    trust_tokenizer: bool = False
    """Accept data whose tokenizer cannot be verified, even if its ids do not look like the tokenizer's."""
    mask_probability: float = Field(0.15, gt=0, lt=1)
    """BERT and T5: the share of tokens to predict."""
    validation_mask_probability: float | None = Field(None, gt=0, lt=1)
    """BERT and T5: that share in validation and the test; null is the same."""
    whole_words: bool = True
    """BERT and T5: hide whole words, and not single tokens."""
    short_probability: float = Field(0.1, ge=0, le=1)
    """BERT and T5: the share of samples that get a random, shorter length."""
    decoder_length: PositiveInt = 128
    """T5: the longest target."""
    shuffle_documents: bool = True
    """GPT: shuffle the documents before cutting them into samples."""
    eod_mask_loss: bool = False
    """GPT: ignore the guess that follows an end-of-document token."""
    reset_position_ids: bool = False
    """GPT: number each document's positions from 0."""
    reset_attention_mask: bool = False
    """GPT: keep attention inside each document."""
    fim: FimConfig | None = None

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the defaults for continued pretraining. A run from random weights has none."""
        if not values.get("init_from") or values.get("data.prefixes") is None:
            return {}
        length = 1024 if values.get("model.family") == "gpt" else 512
        return {
            **CONTINUED_TRAINING,
            "data.seq_length": min(length, values.get("model.max_positions") or length),
        }

    def sample_shape(self, model: ModelConfig) -> SampleShape:
        """Returns the size of every sample."""
        return SampleShape(self.seq_length, self.decoder_length, self.mask_probability, "data.seq_length")

    def corpora(self, part: str) -> tuple[list[str], list[float] | None]:
        """Returns the datasets that are listed for "training", "validation" or "test", and their weights."""
        prefix = _FIELD_PREFIXES[part]
        return getattr(self, f"{prefix}prefixes") or [], getattr(self, f"{prefix}weights")

    def blends(self, part: str) -> list[list[float] | None]:
        """Returns the weights of each phase of a part. Without phases, that is one list of weights, or None."""
        weights = self.corpora(part)[1]
        return (
            [phase.weights or weights for phase in self.phases]
            if self.phases and part == "training"
            else [weights]
        )

    def usual_weights(self, part: str) -> list[float] | None:
        """Returns the weights by which a part's datasets are blended for scoring, which no phase changes."""
        return self.corpora(part)[1] or self.blends(part)[0]

    @model_validator(mode="before")
    @classmethod
    def _default_split(cls, values: Any) -> Any:
        """Gives training all of `prefixes` if validation or the test has datasets of its own."""
        if isinstance(values, dict) and (values.get("validation_prefixes") or values.get("test_prefixes")):
            return {"split": "1,0,0", **values}
        return values

    @model_validator(mode="after")
    def _check_datasets(self) -> Self:
        """Refuses datasets beside mock data, bad weights, and phases whose lengths are missing or needless."""
        if self.mock:
            names = ("prefixes", "phases", "validation_prefixes", "test_prefixes")
            self.refuse_changed("data", names, "cannot be combined with `data.mock`; keep one")
        for part, prefix in _FIELD_PREFIXES.items():
            _check_weights(f"`data.{prefix}weights`", *self.corpora(part))
        for number, phase in enumerate(self.phases or (), 1):
            _check_weights(f"phase {number} of `data.phases`", self.prefixes or [], phase.weights)
            if phase.tokens is None and number < len(self.phases or ()):
                raise ValueError(
                    f"phase {number} of `data.phases` needs tokens; only the last runs to the end"
                )
        if self.phases and self.phases[-1].tokens:
            raise ValueError(
                "the last of `data.phases` runs to the end, so remove its tokens, and set the run's length with "
                "`duration.tokens`"
            )
        return self


def _check_weights(subject: str, datasets: list[str], weights: list[float] | None) -> None:
    if weights is not None and (len(weights) != len(datasets) or not any(weights)):
        raise ValueError(f"{subject} needs one weight for each dataset, and one at least above 0")
