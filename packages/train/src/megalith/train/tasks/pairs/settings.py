"""The settings of fine-tuning T5 on pairs of texts."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from megalith.indexed_data import table_format
from megalith.models import ModelConfig
from megalith.train.config.scoring import MetricConfig, ScoredSets, check_one_for_each_file
from megalith.train.config.task_settings import (
    CONTINUED_TRAINING,
    FileList,
    FileWithTargets,
    IgnoredColumns,
    SampleShape,
    Strings,
    TableData,
    check_probabilities,
)


class _Files(FileList):
    """Tables, or text files in which line i of a source file goes with line i of its target file."""

    files: Strings | None = None
    """CSV, TSV, JSON, JSON Lines or Parquet tables of pairs. Instead of `sources` and `targets`."""
    sources: Strings | None = None
    """Files of inputs, one a line."""
    targets: Strings | None = None
    """Files of outputs, one for each source file."""

    def sets(self) -> list[FileWithTargets]:
        """Returns each table with None, or each source file with its target file."""
        if self.files:
            return [(file, None) for file in self.files]
        return list(zip(self.sources or (), self.targets or (), strict=True))


class PairColumns(IgnoredColumns):
    """The columns of a table of pairs."""

    source: str | None = None
    """The tables' column of inputs; null is `source` or `src`. `a.b` reaches into the objects of a column `a`."""
    target: str | None = None
    """The tables' column of outputs; null is `target` or `tgt`."""


class PairFiles(_Files):
    """The training files, and how their texts are cut and wrapped in special tokens."""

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


class ScoredPairs(_Files, ScoredSets):
    """The files of validation or the test, whose targets are generated and scored."""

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

    def with_defaults_from(self, train: PairFiles) -> PairFiles:
        """Returns these files with training's lengths and special tokens, wherever they set none of their own."""
        return train.model_copy(
            update=self.model_dump(include=set(PairFiles.model_fields), exclude_none=True)
        )


class PairData(TableData):
    """The `data` section for fine-tuning T5 on source and target texts."""

    families: ClassVar[tuple[str, ...]] = ("t5",)
    implied_by: ClassVar[str | None] = "train"
    example_model: ClassVar[str] = "google-t5/t5-small"

    kind: Literal["pairs"] = "pairs"
    train: PairFiles
    validation: ScoredPairs | None = None
    test: ScoredPairs | None = None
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

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns one epoch at a low rate for a pretrained model. A run from random weights has no defaults."""
        has_files = any(values.get(f"data.train.{field}") is not None for field in ("files", "sources"))
        return CONTINUED_TRAINING if values.get("init_from") and has_files else {}

    def sample_shape(self, model: ModelConfig) -> SampleShape:
        """Returns the lengths to which sources and targets are cut."""
        return SampleShape(self.train.max_source_length, self.train.max_target_length)

    @model_validator(mode="after")
    def _check_file_lists(self) -> Self:
        """Refuses a set that is neither tables nor pairs of text files, and lists whose lengths do not match."""
        for part, files in self.file_lists():
            has_only_tables = files.files and not (files.sources or files.targets)
            has_only_text_files = files.sources and files.targets and not files.files
            if not (has_only_tables or has_only_text_files):
                raise ValueError(
                    f"give either `data.{part}.files`, or both `data.{part}.sources` and `data.{part}.targets`"
                )
            files_field = "files" if files.files else "sources"
            check_one_for_each_file(files, part, "targets", files_field)
            if isinstance(files, ScoredPairs):
                files.check_sets(part, files_field, has_metric=files.metric != MetricConfig())
        check_probabilities(self.probabilities, self.train)
        return self

    @model_validator(mode="after")
    def _check_table_settings(self) -> Self:
        """Refuses settings for tables beside text files, and both a column and a template for one side."""
        sets = self.all_sets()
        has_table = any(
            target is None or table_format(source) or table_format(target) for source, target in sets
        )
        if self.columns != PairColumns() and not has_table:
            raise ValueError(
                "`data.columns.source` and `data.columns.target` are for tables; give `data.train.files`"
            )
        if any(target for _, target in sets):
            for_tables = ("header", "source_template", "target_template")
            self.refuse_changed("data", for_tables, "is for tables; give every set as `files`")
        for side in ("source", "target"):
            if getattr(self.columns, side) and getattr(self, f"{side}_template"):
                raise ValueError(f"`data.columns.{side}` and `data.{side}_template` are both set; keep one")
        return self
