"""Opens a file of any kind as rows of id, input, prediction and references."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from megalith.eval._answer_cells import answers_in
from megalith.eval._chats import last_answer, messages_in, without_reasoning
from megalith.eval._common.conll import CONLL_NAME, conll_sentences, has_tagged_words
from megalith.eval._common.errors import FormatError
from megalith.eval._content import Content, table_rows
from megalith.eval._entities import is_entity_tag, join_tags, split_tags
from megalith.eval._errors import EvalError, quote, quote_some
from megalith.eval._fields import (
    CHAT_NAMES,
    USUAL_NAMES,
    DatasetFields,
    Place,
    Records,
    candidates,
    describe,
    find_key,
    is_counter_name,
    is_id_name,
    plain,
)
from megalith.eval._json_files import read_json
from megalith.eval._labels import names_a_class
from megalith.eval._lines import display_name, read_lines
from megalith.eval._numbers import read_number
from megalith.eval._parquet_files import read_parquet
from megalith.eval._table_files import is_table_header, read_table

FORMATS = ("json", "jsonl", "csv", "tsv", "parquet", "conll", "text")

_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet)(\.(gz|zst|bz2|xz))?$", re.IGNORECASE)
_CLASS_NAME_FIELDS = ("label_text", "label_name")
_LINES_TO_JUDGE = 50
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*([{"]|$))')
_NOUNS = {"pred": "predictions", "label": "references"}


class ListText(str):
    """A prediction that is a list, spelt as a table's cell would have it."""

    items: Sequence[str]

    @classmethod
    def of(cls, items: Sequence[str]) -> "ListText":
        text = cls(f"[{', '.join(items)}]")
        text.items = items
        return text


class Row(NamedTuple):
    place: Place
    id: str | None
    input: Any
    prediction: str | None
    references: Sequence[str]
    record: Mapping[str, Any]
    content: Content


# The row of the references, and the prediction of each system; None where one is missing.
Example = tuple[Row, tuple[str | None, ...]]


def _records(path: str, kind: str | None, named: Mapping[str, str], takes_tags: bool) -> tuple[str, Records]:
    name = display_name(path)
    if kind is None and CONLL_NAME.search(path):
        kind = "conll"
    is_guessed = kind is None
    if kind is None and (suffix := _SUFFIX.search(path)):
        kind = suffix[1].lower().replace("ndjson", "jsonl")
    if kind == "parquet":
        return kind, read_parquet(path)
    rest = read_lines(path)
    head = []
    for line in rest:
        head.append(line)
        if not line.isspace():
            break
    if not head:
        raise EvalError(f"{name} is empty; there is nothing to score")
    lines = chain(head, rest)
    if is_guessed and takes_tags and kind in (None, "tsv") and not _JSON_START.match(head[-1]):
        more = list(islice(rest, _LINES_TO_JUDGE))
        kind, lines = (
            "conll" if has_tagged_words([*head, *more], is_entity_tag) else kind,
            chain(head, more, rest),
        )

    if kind == "conll":
        return kind, Records(_sentences(lines, name, named), {"text": "tags", "input": "input"})
    if kind is None:
        kind = (
            "json" if _JSON_START.match(head[-1]) else "csv" if is_table_header(head[-1], named) else "text"
        )
    if kind in ("json", "jsonl"):
        return kind, read_json(lines, name, named)
    if kind in ("csv", "tsv"):
        return kind, read_table(lines, name, kind, named)
    texts = ((number, {"text": line.rstrip("\r\n")}) for number, line in enumerate(lines, 1))
    return kind, Records(texts, {"text": "text"})


def _sentences(lines: Iterable[str], name: str, named: Mapping[str, str]) -> Iterator[tuple[Place, Any]]:
    number = named.get("label", "")
    try:
        for line, (words, tags) in conll_sentences(
            lines, (None, int(number) if re.fullmatch("-?[0-9]+", number) else None)
        ):
            yield line, {"input": " ".join(words), "tags": tags}
    except FormatError as error:
        raise EvalError(f"{name}, {error}") from None


def _text(value: Any, field: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        raise EvalError(f"{field!r} is {'null' if value is None else quote(value)}; it must be a text")
    return value


def _prediction(value: Any, field: str, takes_scores: bool, takes_tags: bool) -> str:
    if takes_tags and isinstance(value, list):
        return join_tags(_text(tag, field) for tag in value)
    if (
        isinstance(value, list)
        and value
        and all(isinstance(guess, dict) and "text" in guess for guess in value)
    ):
        # The n-best list of transformers' run_qa.
        best = max(value, key=lambda guess: read_number(str(guess.get("probability"))) or 0)
        return _text(best["text"], field)
    if takes_scores and isinstance(value, list):  # A score for each class, as a table's cell would have it.
        return ListText.of(["nan" if score is None else _text(score, field) for score in value])
    return _text(value, field)


def _references(value: Any, field: str) -> Sequence[str]:
    """Takes a text, a list of texts, SQuAD's list of {"text": ...} or Hugging Face's {"text": [...]}."""
    if isinstance(value, list):
        for answer in value:
            if not isinstance(answer, str):
                return [_text(a.get("text", a) if isinstance(a, dict) else a, field) for a in value]
        return value
    if isinstance(value, dict) and "text" in value:
        return _references(value["text"], field)
    if value is None:
        raise EvalError(f"{field!r} is null; give a text, or [] for an unanswerable question")
    return (_text(value, field),)


def _with_inner_field(record: Any, name: str) -> Any:
    """Lets a name such as translation.de reach into a field of objects."""
    outer, _, inner = name.partition(".")
    if isinstance(record, dict) and isinstance(value := record.get(outer), dict) and inner in value:
        return {name: value[inner], **record}
    return record


class Source:
    """An open file, to be iterated once. Its first record decides which field holds what.

    `needed` and `optional` are the roles to read, out of "pred" and "label". With `takes_scores`, a prediction
    may be a list of numbers. With `takes_tags`, it and the label are sequences of tags.
    """

    def __init__(
        self,
        path: str,
        kind: str | None,
        named: Mapping[str, str],
        needed: Sequence[str],
        optional: Sequence[str] = (),
        *,
        takes_scores: bool = False,
        takes_tags: bool = False,
    ) -> None:
        self._takes_scores = takes_scores
        self._takes_tags, self._is_dataset = takes_tags, isinstance(named, DatasetFields)
        self.name = display_name(path)
        self.kind, (items, fixed_keys, class_names) = _records(path, kind, named, takes_tags)
        if "." in named.get("label", "") and fixed_keys is None:
            items = ((place, _with_inner_field(record, named["label"])) for place, record in items)
        first = next(items, None)
        if first is None:
            raise EvalError(f"{self.name} has no rows; there is nothing to score")
        self._items = chain([first], items)
        self.has_named_fields = fixed_keys is None
        self.is_table = self.kind in ("csv", "tsv")
        self.keys: dict[str, str] = {}
        self.class_names: dict[str, str] = {}  # For labels that are numbers; whole once all rows are read.
        self.finish: Callable[[Row], Row] | None = None  # Reads further fields of each row.
        # The fields by what they could hold, whether or not they are read for scoring.
        self.labels: list[str] = []
        self.ids: list[str] = []
        self.inputs: list[str] = []
        self.others: list[str] = []  # All but predictions and labels.

        if fixed_keys is not None:
            if len(needed) > 1:
                raise EvalError(
                    f"{self.name} has no fields named pred and label. If it holds only predictions, give "
                    "the answers with --references FILE; otherwise see --format, --pred-field and "
                    "--label-field"
                )
            self.keys = {needed[0] if role == "text" else role: key for role, key in fixed_keys.items()}
            self.ids = [key for role, key in fixed_keys.items() if role == "id"]
            self.inputs = [key for role, key in fixed_keys.items() if role == "input"]
            self.others = self.ids + self.inputs
            return

        place, record = first
        if not isinstance(record, dict):
            raise self._not_an_object(place, record)
        for role in (*needed, *optional, "id", "input"):
            if (key := find_key(role, list(record), named, self.where(place))) is not None:
                self.keys[role] = key
            elif role in needed:
                raise EvalError(
                    f"{self.where(place)}: no field {named.get(role, USUAL_NAMES[role][0])!r} among "
                    f"{quote_some(record)}; name the field of the {_NOUNS[role]} with --{role}-field"
                    + (", or give their file with --references" if role == needed[-1] != needed[0] else "")
                )
        self.class_names = {str(n): name for n, name in enumerate(class_names(self.keys.get("label", "")))}
        self.labels = candidates("label", record, named)
        texts = [*self.labels, *candidates("pred", record, named)]
        self.others = [key for key in record if key not in texts]
        self.ids = [
            key
            for key in self.others
            if key == self.keys.get("id") or is_id_name(key) or is_counter_name(key)
        ]
        self.inputs = [
            key for key in self.others if key == self.keys.get("input") or plain(key) in USUAL_NAMES["input"]
        ]

    def named(self, labels: Sequence[str]) -> Sequence[str]:
        """Returns the labels with the file's own names in place of class numbers."""
        return [self.class_names.get(label.strip(), label) for label in labels]

    def where(self, place: Place) -> str:
        return f"{self.name}, {describe(place)}"

    def _not_an_object(self, place: Place, record: object) -> EvalError:
        return EvalError(
            f'{self.where(place)}: expected an object such as {{"pred": ..., "label": ...}}, '
            f"not {quote(record)}; repair or remove it"
        )

    def _with_content(self) -> Iterator[tuple[Place, Any, Content]]:
        if self.is_table:
            return table_rows(list(self._items), self.others, self.ids, self.inputs)
        if self.kind == "text":
            return (
                (place, record, Content.FULL if record["text"].strip() else Content.LINE)
                for place, record in self._items
            )
        # JSON has no rows but those that a program meant to write.
        return ((place, record, Content.FULL) for place, record in self._items)

    def __iter__(self) -> Iterator[Row]:
        id_key, input_key, pred_key, label_key = map(self.keys.get, ("id", "input", "pred", "label"))
        seen: dict[str, Place] = {}
        row_id, prediction = None, None
        # Where a format has lists of its own, a text means itself, unless the field is SQuAD's.
        has_cells = self.is_table or plain(label_key or "") == "answers"
        is_chat = plain(label_key or "") in CHAT_NAMES
        references: Sequence[str] = ()
        for place, record, content in self._with_content():
            if not isinstance(record, dict):
                raise self._not_an_object(place, record)
            try:
                if pred_key is not None:
                    prediction = record[pred_key]
                    if not isinstance(prediction, str) and prediction is not None:
                        prediction = _prediction(prediction, pred_key, self._takes_scores, self._takes_tags)
                if label_key is not None:
                    label = record[label_key]
                    if is_chat and (messages := messages_in(label)):
                        label = last_answer(messages)
                    elif isinstance(label, str) and (
                        is_chat or (self._is_dataset and label.startswith("<think>"))
                    ):
                        label = without_reasoning(label)
                    elif self._takes_tags and isinstance(label, str):
                        label = split_tags(label)
                    elif has_cells and isinstance(label, str):
                        label = answers_in(label)
                    references = _references(label, label_key)
                    for name in filter(None, map(record.get, _CLASS_NAME_FIELDS)):
                        number, name = str(label).strip(), str(name).strip()
                        if number.lstrip("-").isdecimal() and names_a_class(number, name):
                            self.class_names.setdefault(number, name)
                if id_key is not None:
                    row_id = _text(record[id_key], id_key).strip()
                    if row_id in seen:
                        raise EvalError(
                            f"the id {quote(row_id)} is a duplicate of that at {describe(seen[row_id])}; "
                            "remove one, or name a field that is unique with --id-field"
                        )
                    seen[row_id] = place
                row = Row(place, row_id, record.get(input_key), prediction, references, record, content)
                if self.finish:
                    row = self.finish(row)
            except KeyError as error:
                raise EvalError(
                    f"{self.where(place)}: no field {error} among {quote_some(record) or 'none'}; "
                    "every row needs the fields of the first"
                ) from None
            except (EvalError, FormatError) as error:
                raise EvalError(f"{self.where(place)}: {error}") from None
            yield row
