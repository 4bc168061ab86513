"""Settings for T5's pairs of texts."""

from typing import Literal, Self

from pydantic import (
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from megalith.indexed_data import table_format
from megalith.train.config.rows import IgnoredColumns, Strings, TableData
from megalith.train.config.scoring import MetricConfig, ScoredSets, check_one_each
from megalith.train.config.section import Section


class _Files(Section):
    """Tables, or text files in which line i of a source file goes with line i of its target file."""

    files: Strings | None = None
    """CSV, TSV, JSON, JSON Lines or Parquet tables of pairs. Instead of `sources` and `targets`."""
    sources: Strings | None = None
    """Files of inputs, one a line."""
    targets: Strings | None = None
    """Files of outputs, one for each source file."""

    def sets(self) -> list[tuple[str, str | None]]:
        """Each table with None, or each source file with its target file."""
        if self.files:
            return [(file, None) for file in self.files]
        return list(zip(self.sources or (), self.targets or (), strict=True))


class PairColumns(IgnoredColumns):
    source: str | None = None
    """The tables' column of inputs; null is `source` or `src`. `a.b` reaches into the objects of a column `a`."""
    target: str | None = None
    """The tables' column of outputs; null is `target` or `tgt`."""


class PairFiles(_Files):
    max_source_length: PositiveInt = 512
    """Longer inputs are cut to this many tokens."""
    max_target_length: PositiveInt = 128
    """Longer outputs are cut to this many tokens, and decoding stops here."""
    add_bos: bool = False
    """Put the start token before each input."""
    add_eos: bool = True
    """Put EOS after each input, as Google's T5 expects."""
    pad_as_bos: bool = False
    """Use the padding token as the start token. A tokenizer with no BOS, such as Google's, always does."""
    cut: Literal["right", "left"] = "right"
    """Which end of an over-long text is lost."""


class ScoredFiles(_Files, ScoredSets):
    """Pairs that are decoded and scored, file by file."""

    max_source_length: PositiveInt | None = None
    """Longer inputs are cut to this many tokens; null is as in training."""
    max_target_length: PositiveInt | None = None
    """Decoding stops after this many tokens; null is as in training."""
    add_bos: bool | None = None
    """Put the start token before each input; null is as in training."""
    add_eos: bool | None = None
    """Put EOS after each input; null is as in training."""
    pad_as_bos: bool | None = None
    """Use the padding token as the start token; null is as in training."""
    cut: Literal["right", "left"] | None = None
    """Which end of an over-long text is lost; null is as in training."""
    global_batch_size: PositiveInt | None = None
    """Rows in a batch, for the limit on batches and for drop_last; null is the training size."""
    shuffle: bool = False
    """When the number of batches is limited, score a fixed random choice of rows and not the first ones."""
    drop_last: bool = False
    """Skip the rows that do not fill the last batch."""
    metric: MetricConfig = MetricConfig()

    def framed_like(self, train: PairFiles) -> PairFiles:
        """These files, with training's framing wherever they have none of their own."""
        return train.model_copy(
            update=self.model_dump(include=set(PairFiles.model_fields), exclude_none=True)
        )


class PairData(TableData):
    """T5 fine-tuning."""

    kind: Literal["pairs"] = "pairs"
    """Source and target texts."""
    train: PairFiles
    validation: ScoredFiles | None = None
    test: ScoredFiles | None = None
    columns: PairColumns = PairColumns()
    header: bool | None = None
    """Whether CSV and TSV files name their columns; null is yes, unless data.columns gives only numbers."""
    source_template: str | None = None
    """Builds each input from a table's columns, by name or number: "rte sentence1: {1} sentence2: {2}"."""
    target_template: str | None = None
    """The same for each output. "{score:.1f}" rounds a number."""
    target_names: list[str] | None = None
    """The words that take the place of the targets 0, 1 and so on."""
    temperature: PositiveFloat = 5
    """Several training files are mixed in proportion to their length to the power of 1 / temperature."""
    probabilities: list[NonNegativeFloat] | None = None
    """Mix the training files in these proportions instead."""
    add_characters: bool = False
    """Add to the tokenizer and the model the characters of the training targets that it cannot spell."""
    allow_lossy_targets: bool = False
    """Train on targets that the tokenizer cannot give back as they are, such as capitals in an uncased one."""
    allow_special: bool | None = None
    """Read spellings such as </s> in the pairs as special tokens. Null: they are text, and files full of them stop."""

    def all_sets(self) -> list[tuple[str, str | None]]:
        return [one for files in (self.train, self.validation, self.test) if files for one in files.sets()]

    @model_validator(mode="after")
    def _lists_agree(self) -> Self:
        for part in ("train", "validation", "test"):
            if (files := getattr(self, part)) is None:
                continue
            if not (bool(files.sources) == bool(files.targets) != bool(files.files)):
                raise ValueError(
                    f"give either `data.{part}.files`, or both `data.{part}.sources` and `data.{part}.targets`"
                )
            field = "files" if files.files else "sources"
            check_one_each(files, part, "targets", field)
            if isinstance(files, ScoredFiles):
                files.check_sets(part, field, files.metric != MetricConfig())
        shares = self.probabilities
        if shares is not None and (len(shares) != len(self.train.sets()) or not any(shares)):
            raise ValueError("`data.probabilities` needs a number for each training file, not all of them 0")
        if self.columns != PairColumns() and not any(
            target is None or table_format(source) or table_format(target)
            for source, target in self.all_sets()
        ):
            raise ValueError(
                "`data.columns.source` and `data.columns.target` are for tables; give `data.train.files`"
            )
        if any(target for _, target in self.all_sets()):
            for_tables = ("header", "source_template", "target_template")
            self.refuse_changed("data", for_tables, "is for tables; give every set as `files`")
        for side in ("source", "target"):
            if getattr(self.columns, side) and getattr(self, f"{side}_template"):
                raise ValueError(f"`data.columns.{side}` and `data.{side}_template` are both set; keep one")
        return self
