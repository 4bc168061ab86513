"""The settings that the validation and test sets of all fine-tuning tasks share: names, metrics and predictions."""

from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt

from megalith.train.config.section import Section
from megalith.train.config.task_settings import Strings


# Checkpoints store a digest of this class's repr, so its name and the order of its fields must not change.
class MetricConfig(Section):
    """A metric of `megalith eval`, with its options."""

    name: str = "exact_string_match"
    """How predictions are scored: any metric of `megalith eval`. A head's own scores are always logged."""
    language: str | None = None
    """The language whose normaliser the squad metric uses; null goes by each text's script."""
    average: str | None = None
    """How a classification metric averages over classes: micro, macro or weighted."""
    num_classes: PositiveInt | None = None
    """The number of classes, for a classification metric."""
    class_labels: list[str] | None = None
    """The classes' names, when labels are words."""
    labels_are_strings: bool = False
    """Labels are entries of class_labels, not integers."""
    positive_class: str | None = None
    """The class that binary_f1 scores; null is the second of two."""


def _name_as_mapping(entry: Any) -> Any:
    return {"name": entry} if isinstance(entry, str) else entry


class ScoredSets(Section):
    """The base of `data.validation` and `data.test`, whose files are each scored by themselves.

    A subclass is a `FileList` too, and adds the field `metric`.
    """

    names: Strings | None = None
    """A name for each file, for its metrics and predictions; null numbers them dataloader0, dataloader1, ..."""
    micro_batch_size: PositiveInt | None = None
    """Rows that a rank scores at once; null is the training size."""
    predictions_prefix: str | None = None
    """Write predictions to <prefix>_<validation|test>_<name>_inputs_preds_labels.jsonl."""
    metrics: list[Annotated[MetricConfig, BeforeValidator(_name_as_mapping)]] | None = None
    """A metric for each file, in place of `metric`: a name, or a mapping with the fields of `metric`."""

    def check_sets(self, part: str, files_field: str, has_metric: bool) -> None:
        """Raises a ValueError unless the names and the metrics suit the files that `files_field` lists."""
        for field in ("names", "metrics"):
            check_one_for_each_file(self, part, field, files_field)
        names = self.names or []
        if len(set(names)) < len(names) or any("/" in name for name in names):
            raise ValueError(f"`data.{part}.names` become file names: make them distinct, without '/'")
        if self.metrics and has_metric:
            raise ValueError(f"`data.{part}.metrics` and `data.{part}.metric.name` are both set; keep one")


def check_one_for_each_file(section: Section, part: str, field: str, files_field: str) -> None:
    """Raises a ValueError if `data.<part>.<field>` is set, and is not as long as the list of files."""
    entries, files = getattr(section, field), getattr(section, files_field)
    if entries is not None and len(entries) != len(files):
        raise ValueError(
            f"`data.{part}.{field}` has {len(entries)} entries and `data.{part}.{files_field}` has {len(files)}; "
            "give one for each source file"
        )
