"""Settings that validation and test sets share: their names, metrics and prediction files."""

from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt

from megalith.train.config.rows import Strings
from megalith.train.config.section import Section


class MetricConfig(Section):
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


def _named(entry: Any) -> Any:
    return {"name": entry} if isinstance(entry, str) else entry


class ScoredSets(Section):
    names: Strings | None = None
    """A name for each file, for its metrics and predictions; null numbers them dataloader0, dataloader1, ..."""
    micro_batch_size: PositiveInt | None = None
    """Rows that a rank scores at once; null is the training size."""
    predictions_prefix: str | None = None
    """Write predictions to <prefix>_<validation|test>_<name>_inputs_preds_labels.jsonl."""
    metrics: list[Annotated[MetricConfig, BeforeValidator(_named)]] | None = None
    """A metric for each file, in place of `metric`: a name, or a mapping with the fields of `metric`."""

    def check_sets(self, part: str, field: str, has_metric: bool) -> None:
        """For validators. `field` is the one that lists the files."""
        for name in ("names", "metrics"):
            check_one_each(self, part, name, field)
        names = self.names or []
        if len(set(names)) < len(names) or any("/" in name for name in names):
            raise ValueError(f"`data.{part}.names` become file names: make them distinct, without '/'")
        if self.metrics and has_metric:
            raise ValueError(f"`data.{part}.metrics` and `data.{part}.metric.name` are both set; keep one")


def check_one_each(files: Section, part: str, name: str, field: str) -> None:
    entries, wanted = getattr(files, name), getattr(files, field)
    if entries is not None and len(entries) != len(wanted):
        raise ValueError(
            f"`data.{part}.{name}` has {len(entries)} entries and `data.{part}.{field}` has {len(wanted)}; "
            "give one for each source file"
        )
