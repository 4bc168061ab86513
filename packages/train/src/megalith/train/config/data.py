"""Settings for tokenizers and for each kind of training data."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    Tag,
    model_validator,
)

from megalith.train.config.rows import AnyData, EpochData, Strings
from megalith.train.config.section import PluginSection, Section, tag_of
from megalith.train.tasks.chat.settings import ChatData
from megalith.train.tasks.labelled.settings import ClassificationData, SpanData, TaggingData
from megalith.train.tasks.pairs.settings import PairData


class TokenizerConfig(Section):
    source: str | None = None
    """A saved tokenizer's folder, a Hugging Face name or folder, or one tokenizer file. Instead of `type`."""
    type: str | None = None
    """Megatron's name for the kind of tokenizer, such as BertWordPieceLowerCase or GPT2BPETokenizer."""
    vocab_file: str | None = None
    """The vocabulary of that type; null downloads the usual one."""
    merge_file: str | None = None
    """The merges of a GPT2BPETokenizer."""
    model: str | None = None
    """The model file of a SentencePieceTokenizer, or the source of a HuggingFaceTokenizer."""
    extra_ids: NonNegativeInt = 0
    """Sentinel tokens to add to that type, which T5 pretraining needs."""
    own_ends: bool = False
    """Add a BOS and an EOS token to a WordPiece vocabulary, before the sentinels, as Megatron's T5 does."""
    vocab_size: PositiveInt | None = None
    """The size of a NullTokenizer or a TikTokenizer."""
    eod_id: NonNegativeInt | None = None
    """The end-of-document id of a NullTokenizer; null adds one after the others."""
    pattern: Literal["v1", "v2"] | None = None
    """How a TikTokenizer cuts text into words."""
    reserved_ids: PositiveInt | None = None
    """How many special tokens come before a TikTokenizer's own; null is 1,000."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.source is not None:
            names = tuple(name for name in type(self).model_fields if name != "source")
            self.refuse_changed("tokenizer", names, "cannot be combined with `tokenizer.source`; keep one")
        elif self.type is None:
            raise ValueError("set `tokenizer.type` or `tokenizer.source`")
        return self


class IndexedData(AnyData):
    """Pretraining on .bin/.idx datasets."""

    kind: Literal["indexed"] = "indexed"
    """indexed (.bin/.idx), hdf5, pairs, classification, tagging, spans, chat, or module:Class for your own task."""
    prefixes: Strings | None = None
    """One or more datasets, each named without .bin or .idx."""
    weights: list[NonNegativeFloat] | None = None
    """Each dataset's share of the samples; 0 excludes it. Null weighs them by their tokens."""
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
    """Validate or test on text that the run trains on. Such scores say nothing about new text, so that is refused."""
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
    trust_tokenizer: bool = False
    """Accept data from other tools or earlier releases even if its ids do not look like the tokenizer's."""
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

    def corpora(self, part: str) -> tuple[list[str], list[float] | None]:
        """The datasets that are this part's own, and their weights."""
        lead = "" if part == "training" else f"{part}_"
        return getattr(self, f"{lead}prefixes") or [], getattr(self, f"{lead}weights")

    @model_validator(mode="before")
    @classmethod
    def _whole_for_training(cls, values: Any) -> Any:
        is_apart = isinstance(values, dict) and (
            values.get("validation_prefixes") or values.get("test_prefixes")
        )
        return {"split": "1,0,0", **values} if is_apart else values

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        if self.mock:
            names = ("prefixes", "validation_prefixes", "test_prefixes")
            self.refuse_changed("data", names, "cannot be combined with `data.mock`; keep one")
        for part, lead in (("training", ""), ("validation", "validation_"), ("test", "test_")):
            prefixes, weights = self.corpora(part)
            if weights is not None and (len(weights) != len(prefixes) or not any(weights)):
                raise ValueError(
                    f"`data.{lead}weights` needs one weight for each dataset, and one at least above 0"
                )
        return self


class Hdf5Data(EpochData):
    """BERT pretraining on shards that are already masked."""

    kind: Literal["hdf5"] = "hdf5"
    path: str
    """One shard, or a folder of them."""
    max_predictions: PositiveInt | None = None
    """The most masked tokens to predict in a row; null takes the file's width."""
    max_rows: PositiveInt | None = None
    """Use only the first so many rows."""


class PluginData(EpochData, PluginSection):
    """A task of the user's own."""

    model_config = PluginSection.model_config


DataConfig = Annotated[
    Annotated[IndexedData, Tag("indexed")]
    | Annotated[Hdf5Data, Tag("hdf5")]
    | Annotated[PairData, Tag("pairs")]
    | Annotated[ClassificationData, Tag("classification")]
    | Annotated[TaggingData, Tag("tagging")]
    | Annotated[SpanData, Tag("spans")]
    | Annotated[ChatData, Tag("chat")]
    | Annotated[PluginData, Tag("plug-in")],
    Discriminator(tag_of),
]
