"""Opens the files to score, and streams their examples in the form that the metric takes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from megalith.eval._common.columns import keys_named
from megalith.eval.errors import EvalError
from megalith.eval.examples.class_examples import class_examples
from megalith.eval.examples.empty_rows import without_padding
from megalith.eval.examples.pairing import pair
from megalith.eval.examples.set_examples import are_label_sets, set_examples
from megalith.eval.files.fields import Fields
from megalith.eval.files.rows import Example, RowReader
from megalith.eval.metrics.base import Metric
from megalith.eval.metrics.classification import Classification
from megalith.eval.metrics.label_sets import LabelSets
from megalith.eval.metrics.string_match import StringMatch


def open_files(
    files: ExitStack,
    system_paths: Sequence[str],
    format: str | None,
    reference_path: str | None,
    references_format: str | None,
    named: Mapping[str, str],
    metric: Metric[Any],
) -> tuple[RowReader, list[RowReader]]:
    """Returns the file of references and each system's file of predictions, which `files` will close.

    Without a `reference_path`, the first system's file has the references too.
    """
    open_file = partial(RowReader, files, takes_scores=not metric.reads_text, takes_tags=metric.reads_tags)
    if reference_path is None:
        references = open_file(system_paths[0], format, Fields(named), ["pred", "label"])
        others = [open_file(path, format, Fields(named), ["pred"], ["label"]) for path in system_paths[1:]]
        systems = [references, *others]
    else:
        systems = [open_file(path, format, Fields(named), ["pred"]) for path in system_paths]
        fields = Fields(named, dataset="texts" if metric.reads_text else "classes")
        references = open_file(reference_path, references_format, fields, ["label"])
    _check_named_fields(named, [references, *systems])
    return references, systems


def read_examples(
    references: RowReader,
    systems: list[RowReader],
    metric: Metric[Any],
    pair_by: str | None,
    empty_rows: str | None,
    set_metric: LabelSets | None,
    label_separator: str | None,
) -> tuple[Metric[Any], Iterable[Example]]:
    """Returns the metric to use, and the examples to score, each with one prediction for each system.

    `set_metric` takes the place of `metric` if the examples turn out to have sets of labels.
    """
    paired = pair(references, systems, pair_by, empty_rows)
    # A class or a number cannot be empty, so for those an empty row is no example.
    examples = without_padding(paired, references, empty_rows or (None if metric.reads_text else "skip"))
    if references is not systems[0] and metric.reads_text:
        examples = _as_tested(examples, references, is_exact=isinstance(metric, StringMatch))
    if isinstance(metric, Classification | LabelSets):
        listed = list(examples)
        if set_metric and (metric is set_metric or label_separator or are_label_sets(listed)):
            return set_metric, set_examples(listed, references, set_metric.declared_classes, label_separator)
        return metric, class_examples(listed, references, metric.declared_classes)
    if references.class_names and (metric.reads_text or metric.reads_tags):
        return metric, (
            (row._replace(references=references.with_class_names(row.references)), predictions)
            for row, predictions in examples
        )
    return metric, examples


def _as_tested(examples: Iterable[Example], references: RowReader, is_exact: bool) -> Iterator[Example]:
    """Yields the examples as `megalith test` scores them.

    A blank input with a blank line for its target is no example, and spaces around a target do not count.
    """
    for row, predictions in examples:
        is_pair_of_lines = references.format == "text" and isinstance(row.input, str)
        if is_pair_of_lines and not (row.input + row.references[0]).strip():
            continue
        if is_exact:
            texts = dict.fromkeys([*row.references, *map(str.strip, row.references)])
            row = row._replace(references=list(texts))
        yield row, predictions


def _check_named_fields(named: Mapping[str, str], readers: list[RowReader]) -> None:
    """Raises if the user named a field that none of the files has. The first reader has the references."""
    keys = [key for reader in readers if reader.has_named_fields for key in reader.keys.values()]
    for role, name in named.items():
        if not keys_named(name, keys) and not (role == "label" and readers[0].format == "conll"):
            files = " or ".join(dict.fromkeys(reader.name for reader in readers))
            raise EvalError(f"no field {name!r} in {files}; correct --{role}-field, or leave it out")
