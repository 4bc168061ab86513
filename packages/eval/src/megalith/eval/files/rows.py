"""Reads a file's records as rows, each with its id, input, prediction and references."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

from megalith.eval._common.cells import without_surrogates
from megalith.eval._common.chats import THINK, split_reasoning
from megalith.eval._common.columns import normalize_name, with_inner_keys
from megalith.eval._common.errors import FormatError
from megalith.eval._common.text_files import Place, describe, display_name
from megalith.eval._common.usual_columns import LABEL_NAME, MESSAGES
from megalith.eval.errors import EvalError, quote, quote_some
from megalith.eval.files.chats import last_answer, messages_in
from megalith.eval.files.fields import CHAT_NAMES, USUAL_NAMES, Fields, is_counter_name, is_id_name
from megalith.eval.files.records import open_records
from megalith.eval.files.values import read_prediction, read_references, read_text
from megalith.eval.metrics.answer_lists import answers_in
from megalith.eval.metrics.entities import split_tags
from megalith.eval.metrics.labels import names_a_class

# An id that a spreadsheet could have filled down a column, such as 17 or q17. The groups are its prefix and number.
SERIAL_ID = re.compile(r"(\D*)(\d{1,18})(?:\.0+)?")

_NOUNS = {"pred": "predictions", "label": "references"}


class Content(IntEnum):
    """Grades how much a row holds, which tells an example from a spreadsheet's padding."""

    EMPTY = 0  # A table's row of empty cells.
    LEFTOVER = 1  # It has only cells that are neither its id nor its input, such as a row number.
    PLACEHOLDER = 2  # It is a blank line of a text file, or has only a serial id.
    FULL = (
        3  # It has a prediction, a label, an input or any other id, or a program wrote it as JSON or Parquet.
    )


class Row(NamedTuple):
    """One row of a file. A role that was not read is None, or for `references` empty."""

    place: Place
    id: str | None
    input: Any
    prediction: str | None
    references: Sequence[str]
    record: Mapping[str, Any]
    content: Content


# The row that has the references, and the prediction of each system, which is None where it is missing.
Example = tuple[Row, tuple[str | None, ...]]


class RowReader:
    """An open file whose rows can be iterated once. Its first record decides which field has which role.

    `needed` and `optional` are the roles to read, out of "pred" and "label". With `takes_scores`, a prediction
    may be a list of numbers. With `takes_tags`, it and the label are sequences of tags. `files` closes the file.
    """

    def __init__(
        self,
        files: ExitStack,
        path: str,
        format: str | None,
        fields: Fields,
        needed: Sequence[str],
        optional: Sequence[str] = (),
        *,
        takes_scores: bool = False,
        takes_tags: bool = False,
    ) -> None:
        self._takes_scores, self._takes_tags = takes_scores, takes_tags
        self._is_dataset = fields.dataset is not None
        self.name = display_name(path)
        self.format, records, fixed_keys, class_names = open_records(
            files, path, format, fields, needed, takes_tags
        )
        self.has_named_fields = fixed_keys is None
        self.is_csv = self.format in ("csv", "tsv")
        if "." in fields.named.get("label", "") and self.has_named_fields:
            records = (
                (place, with_inner_keys(one) if isinstance(one, dict) else one) for place, one in records
            )
        if (first := next(records, None)) is None:
            raise EvalError(f"{self.name} has no rows; there is nothing to score")
        self._records = chain([first], records)

        self.keys: dict[str, str] = {}
        """The key of each role that is read."""
        self.label_keys: list[str] = []
        """The keys that could hold labels, even if those are not read."""
        self.other_keys: list[str] = []
        """The keys that hold neither predictions nor labels."""
        self.input_keys: list[str] = []
        """The keys that could hold inputs."""
        if fixed_keys is None:
            self._find_keys(*first, fields, needed, optional)
        else:
            self._take_fixed_keys(fixed_keys, needed)
        self.class_names = {str(n): name for n, name in enumerate(class_names(self.keys.get("label", "")))}
        """The name of each class whose labels are numbers. It is complete once all rows have been read."""
        self.finish_row: Callable[[Row], Row] | None = None
        """A caller may set this, to read further fields of each row."""

    def _take_fixed_keys(self, fixed_keys: Mapping[str, str], needed: Sequence[str]) -> None:
        """Adopts the keys of a format that has no field names of its own, such as plain text."""
        if len(needed) > 1:
            raise EvalError(
                f"{self.name} has no fields named pred and label. If it holds only predictions, give the answers "
                "with --references FILE; otherwise see --format, --pred-field and --label-field"
            )
        self.keys = {needed[0] if role == "text" else role: key for role, key in fixed_keys.items()}
        self.label_keys = [key for role, key in self.keys.items() if role == "label"]
        self.input_keys = [key for role, key in self.keys.items() if role == "input"]
        self.other_keys = [key for role, key in self.keys.items() if role in ("id", "input")]

    def _find_keys(
        self, place: Place, record: Any, fields: Fields, needed: Sequence[str], optional: Sequence[str]
    ) -> None:
        """Finds, in the first record, the fields that hold the prediction, label, id and input."""
        if not isinstance(record, dict):
            raise self._not_an_object(place, record)
        for role in (*needed, *optional, "id", "input"):
            if (key := fields.find(role, list(record), self.where(place))) is not None:
                self.keys[role] = key
            elif role in needed:
                could_be_elsewhere = role == "label" and "pred" in needed
                raise EvalError(
                    f"{self.where(place)}: no field {fields.named.get(role, USUAL_NAMES[role][0])!r} among "
                    f"{quote_some(record)}; name the field of the {_NOUNS[role]} with --{role}-field"
                    + (", or give their file with --references" if could_be_elsewhere else "")
                )
        self.label_keys = fields.candidates("label", record)
        self._text_keys = [*fields.candidates("pred", record), *self.label_keys]
        self.other_keys = [key for key in record if key not in self._text_keys]
        # A label that is a whole chat holds the input too.
        chats = [key for key in self.label_keys if normalize_name(key) in MESSAGES]
        self.input_keys = fields.inputs([*self.other_keys, *chats])

    @property
    def id_keys(self) -> list[str]:
        """Returns the id's key, and then the other keys that are named like ids."""
        named_like_ids = filter(is_id_name, self.other_keys)
        return list(
            dict.fromkeys([self.keys["id"], *named_like_ids] if "id" in self.keys else named_like_ids)
        )

    @property
    def numbering_keys(self) -> list[str]:
        """Returns the keys that could number the rows: those of ids, and those named like a row number."""
        return [*self.id_keys, *filter(is_counter_name, self.other_keys)]

    def with_class_names(self, labels: Sequence[str]) -> Sequence[str]:
        """Returns the labels with the file's own names in place of class numbers."""
        return [self.class_names.get(label.strip(), label) for label in labels]

    def where(self, place: Place) -> str:
        """Returns the file's name and a row's place, to start a message."""
        return f"{self.name}, {describe(place)}"

    def __iter__(self) -> Iterator[Row]:
        """Yields each record as a `Row`. A bad value or a repeated id raises an error with its place in the file."""
        id_key, input_key, pred_key, label_key = map(self.keys.get, ("id", "input", "pred", "label"))
        read_label = self._label_reader()
        id_places: dict[str, Place] = {}
        row_id, prediction = None, None
        references: Sequence[str] = ()
        for place, record, content in self._with_content():
            if not isinstance(record, dict):
                raise self._not_an_object(place, record)
            try:
                if pred_key is not None:
                    prediction = record[pred_key]
                    if isinstance(prediction, str):
                        prediction = without_surrogates(prediction, "")
                    elif prediction is not None:
                        prediction = read_prediction(
                            prediction, pred_key, self._takes_scores, self._takes_tags
                        )
                if label_key is not None:
                    references = read_references(read_label(record[label_key]), label_key)
                    if not "".join(references).isascii():
                        references = without_surrogates(list(references), "")
                    if not record.keys().isdisjoint(LABEL_NAME):
                        self._note_class_name(record, label_key)
                if id_key is not None:
                    row_id = read_text(record[id_key], id_key).strip()
                    if row_id in id_places:
                        raise EvalError(
                            f"the id {quote(row_id)} is a duplicate of that at {describe(id_places[row_id])}; "
                            "remove one, or name a field that is unique with --id-field"
                        )
                    id_places[row_id] = place
                row = Row(place, row_id, record.get(input_key), prediction, references, record, content)
                if self.finish_row:
                    row = self.finish_row(row)
            except KeyError as error:
                raise EvalError(
                    f"{self.where(place)}: no field {error} among {quote_some(record) or 'none'}; "
                    "every row needs the fields of the first"
                ) from None
            except (EvalError, FormatError) as error:
                raise EvalError(f"{self.where(place)}: {error}") from None
            yield row

    def _label_reader(self) -> Callable[[Any], Any]:
        """Returns a function that unpacks a label which is a chat, or a text with reasoning, tags or a list."""
        name = normalize_name(self.keys.get("label", ""))
        is_chat = name in CHAT_NAMES
        # Where the format has lists of its own, a text that looks like one is only a text, except in SQuAD's field.
        may_spell_lists = self.is_csv or name == "answers"

        def read_label(label: Any) -> Any:
            """Returns what a label is scored as: a chat's last answer, its tags, its listed answers, or itself."""
            if is_chat and (messages := messages_in(label)):
                return last_answer(messages)
            if not isinstance(label, str):
                return label
            if is_chat or (self._is_dataset and label.startswith(THINK)):
                return split_reasoning(label)[1]
            if self._takes_tags:
                return split_tags(label)
            return answers_in(label) if may_spell_lists else label

        return read_label

    def _note_class_name(self, record: Mapping[str, Any], label_key: str) -> None:
        """Records the name that a row gives its class number in a field such as `label_text`."""
        number = str(record[label_key]).strip()
        for value in filter(None, map(record.get, LABEL_NAME)):
            if number.lstrip("-").isdecimal() and names_a_class(number, name := str(value).strip()):
                self.class_names.setdefault(number, name)

    def _with_content(self) -> Iterator[tuple[Place, Any, Content]]:
        """Yields each record with its place and its content."""
        if self.is_csv:
            return self._csv_with_content()
        full = Content.FULL  # Looking up an enum's member is slow.
        if self.format == "text":
            return (
                (place, record, full if record["text"].strip() else Content.PLACEHOLDER)
                for place, record in self._records
            )
        return ((place, record, full) for place, record in self._records)

    def _csv_with_content(self) -> Iterator[tuple[Place, Any, Content]]:
        """Yields the same for a table, without the rows that are surely padding."""
        full, previous = Content.FULL, None
        for place, record in self._records:
            if record[self._text_keys[0]].strip() or any(record[key].strip() for key in self._text_keys):
                previous = record
                yield place, record, full
            elif (content := self._content_without_texts(record, previous)) is not None:
                yield place, record, content

    def _content_without_texts(
        self, record: dict[str, str], previous: dict[str, str] | None
    ) -> Content | None:
        """Returns the content of a table's row that has no prediction and no label, or None if it is padding.

        `previous` is the last row that had either. It shows which cells an example fills.
        """
        filled = {key: cell for key in self.other_keys if (cell := record[key].strip())}
        expected = {key for key in self.other_keys if previous is None or previous[key].strip()}
        ids = [filled[key] for key in self.id_keys if key in filled]
        if not filled.keys().isdisjoint(self.input_keys) or not all(map(SERIAL_ID.fullmatch, ids)):
            return Content.FULL
        if ids and expected.isdisjoint(self.input_keys):
            return Content.PLACEHOLDER
        if ("id" in self.keys and not ids) or (expected and not filled):
            return None
        return Content.LEFTOVER if filled else Content.EMPTY

    def _not_an_object(self, place: Place, record: object) -> EvalError:
        return EvalError(
            f'{self.where(place)}: expected an object such as {{"pred": ..., "label": ...}}, '
            f"not {quote(record)}; repair or remove it"
        )
