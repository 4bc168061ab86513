"""Reads a table's rows as a prompt with a chosen and a rejected answer, in TRL's forms and in NeMo-Aligner's."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from megalith.indexed_data import Column, DataError, column_names, read_cell, read_table, table_format
from megalith.train._common import usual_columns
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.cells import contains, label_name, number_in, text_of, texts_in
from megalith.train.tasks.shared.chats.columns import (
    BESIDE_A_PROMPT,
    BESIDE_EITHER,
    optional_columns,
    unread_kinds,
)
from megalith.train.tasks.shared.chats.messages import Message, history_in, messages_in, turns_in
from megalith.train.tasks.shared.chats.tables import prompt_in, with_system_and_tools
from megalith.train.tasks.shared.columns import column_setting, find_column
from megalith.train.tasks.shared.preferences.settings import ComparisonColumns, ComparisonFormat
from megalith.train.tasks.shared.unread_columns import UnreadColumns

ANSWERS = {"chosen": ("chosen", "chosen_response"), "rejected": ("rejected", "rejected_response")}
_PROMPTS = (*usual_columns.PROMPT, "query", *usual_columns.MESSAGES)
_ONLY_FOR_CHATS = {
    "system": BESIDE_EITHER["system"],
    "tools": BESIDE_EITHER["tools"],
    "history": BESIDE_A_PROMPT["history"],
}
_ALTERNATING = Column(["text"], "")
# A CSV file holds messages as the text that JSON or Python spells them with.
_SPELT_MESSAGE = re.compile(
    r"""(?=.*['"](role|from)['"]:)\[?\{['"](role|content|from|value)['"]:""", re.DOTALL
)
# The start or the end of a prompt to which a chat template has been applied already.
_FORMATTED = re.compile(
    r"\A\s*(<extra_id_\d+>|<\|\w+\|>|(<s>)?\s*\[INST\]|(<bos>)?<start_of_turn>)|\nAssistant:\s*\Z"
)


class Comparison(NamedTuple):
    """A prompt and its answers, the chosen one first. All are lists of messages, or all are texts to be joined."""

    where: str
    """The file and the row, for error messages."""
    prompt: Any
    answers: Sequence[Any]
    tools: list[Any] | None = None
    margin: float = 0
    """By how much a reward model should prefer the chosen answer."""

    @property
    def is_plain(self) -> bool:
        """Returns whether these are texts, to which no chat template applies."""
        return isinstance(self.prompt, str)

    def texts(self) -> list[str]:
        """Returns the text of the prompt, and then that of each answer. Blank lines separate messages."""
        parts = [self.prompt, *self.answers]
        return parts if self.is_plain else ["\n\n".join(turn["content"] for turn in part) for part in parts]

    def has_empty_answer(self) -> bool:
        """Returns whether an answer has neither text nor a tool call."""
        if self.is_plain:
            return not all(map(str.strip, self.answers))
        return not all(turns[-1]["content"].strip() or "tool_calls" in turns[-1] for turns in self.answers)


def has_pairs(file: str, given: ComparisonColumns) -> bool:
    """Returns whether the file is a table with a column of chosen answers and one of rejected ones, neither ignored."""
    with suppress(DataError):
        columns = _answer_columns(given).values()
        keys = column_names(file, list(columns)) if table_format(file) else []
        ignored = {find_column([name], keys) for name in given.ignore or ()}
        return all(column.find([key for key in keys if key not in ignored]) for column in columns)
    return False


class ComparisonTable:
    """A file of preferences. With `is_training`, its error messages name settings, and otherwise options.

    Only a reward model reads a `margin` column.
    """

    def __init__(self, file: str, form: ComparisonFormat, *, is_training: bool, reads_margin: bool) -> None:
        self._file, self._plain_text, self._is_training = file, form.plain_text, is_training
        self._is_csv = table_format(file) in ("csv", "tsv")
        given = form.columns
        self._columns = columns = _answer_columns(given)
        keys = column_names(file, list(columns.values()), every_row=True)
        if not keys:
            raise TrainError(f"{file} has no rows. Give a file with examples.")
        if (
            given == ComparisonColumns()
            and _ALTERNATING.find(keys)
            and not any(c.find(keys) for c in columns.values())
        ):
            self._columns = columns = {"text": _ALTERNATING}
        else:
            self._refuse_missing(keys)
            if given.prompt:
                columns["prompt"] = Column([given.prompt], "`data.columns.prompt`")
            optional: dict[str, Sequence[str]] = {} if given.prompt else {"prompt": _PROMPTS}
            optional |= {**_ONLY_FOR_CHATS, "context": BESIDE_A_PROMPT["context"]}
            optional |= {"margin": ["margin"]} if reads_margin else {}
            read = [column.find(keys) or "" for column in columns.values()]
            columns |= optional_columns(optional, keys, read, given.context, given.ignore)
            if (
                "prompt" not in columns
            ):  # It may be in the conversations, which the check of unread columns sees.
                columns.pop("context", None)
        self.names = {role: column.find(keys) or column.names[0] for role, column in columns.items()}
        """The file's own name for each column that is read, by its role."""
        kinds = unread_kinds("prompt" in columns, is_training)
        self._unread = UnreadColumns(
            keys, kinds, read=self.names.values(), ignored=given.ignore or (), is_training=is_training
        )

    def __iter__(self) -> Iterator[Comparison]:
        """Yields every row that is not empty."""
        if "text" in self._columns:
            yield from self._alternating_rows()
            return
        for where, cells in self._rows():
            pair = self._comparison(where, cells)
            if self._unread.columns:
                self._unread.check(where, cells, list(texts_in([pair.prompt, *pair.answers])))
            yield pair._replace(margin=_margin_in(cells.get("margin"), where))

    def _refuse_missing(self, keys: Sequence[str]) -> None:
        """Raises if a needed column is not among `keys`."""
        if missing := [role for role, column in self._columns.items() if not column.find(keys)]:
            wanted = " and ".join(repr(self._columns[role].names[0]) for role in missing)
            settings = " and ".join(column_setting(role, "NAME", self._is_training) for role in missing)
            present = ", ".join(repr(key[:40]) for key in keys[:10])
            raise TrainError(
                f"{self._file} needs the column(s) {wanted}, and has {present}. Name yours with {settings}."
            )

    def _rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the place of each row that is not empty, and its cells by role."""
        columns = self._columns | self._unread.columns
        for row in read_table(self._file, list(columns.values())):
            if any(value not in (None, "") for value in row.values):
                yield f"{self._file}, {row.place}", dict(zip(columns, row.values, strict=True))

    def _alternating_rows(self) -> Iterator[Comparison]:
        """Yields the pairs of Aligner's reward data, where each chosen text is followed by the rejected one."""
        rows = ((where, text_of(cells["text"], where, "text")) for where, cells in self._rows())
        for where, chosen in rows:
            pair = _split_texts(where, chosen, rejected := next(rows, ("", ""))[1])
            if not (rejected and pair.prompt.strip()):
                raise TrainError(
                    f"{where}: the next row does not start as this one does. In a file that has only 'text', each "
                    "prompt with its chosen answer must be followed by the same prompt with the rejected one."
                )
            yield pair

    def _comparison(self, where: str, cells: dict[str, Any]) -> Comparison:
        """Returns a row's prompt and its two answers, as plain texts or as messages."""
        for role in ANSWERS:
            if cells[role] is None or cells[role] == []:
                raise TrainError(f"{where}: {self.names[role]!r} is missing. Fill it in, or remove the row.")
        answers = [self._turns(cells[role], where) for role in ANSWERS]
        prompt = self._prompt(cells, where)
        if all(_is_text(cells[role], turns) for role, turns in zip(ANSWERS, answers, strict=True)):
            texts = [turns[0]["content"] for turns in answers]
            if "prompt" not in cells:
                return self._plain(self._with_common_start(where, *texts), cells)
            if not prompt:
                raise TrainError(f"{where}: the prompt is empty. Fill it in, or remove the row.")
            if isinstance(cells["prompt"], str) and len(prompt) == 1 and self._is_plain(prompt, where):
                return self._plain(Comparison(where, prompt[0]["content"], texts), cells)

        prompt, answers = _split_conversations(prompt, answers, where)
        prompt = history_in(cells.get("history"), where) + prompt
        answered = [turn for turns in answers for turn in turns]
        _, messages, tools = with_system_and_tools(prompt + answered, cells, where)
        return Comparison(where, messages[: -len(answered)], answers, tools)

    def _with_common_start(self, where: str, chosen: str, rejected: str) -> Comparison:
        """Returns a pair of whole texts. Raises if they share no prompt, which is then probably in another column."""
        pair = _split_texts(where, chosen, rejected)
        if not (pair.prompt.strip() or self._plain_text or pair.has_empty_answer() or chosen == rejected):
            plain = "`data.plain_text`=true" if self._is_training else "--plain-text true"
            raise TrainError(
                f"{where}: no prompt comes before the answers. Name its column with "
                f"{column_setting('prompt', 'NAME', self._is_training)}, or add {plain} if there is none."
            )
        return pair

    def _turns(self, cell: Any, where: str) -> list[Message]:
        """Returns an answer's messages. The cell is a text, a message, or a list of messages."""
        if self._is_csv and isinstance(cell, str) and _SPELT_MESSAGE.match(cell):
            with suppress(DataError):
                cell = read_cell(cell, where)
        if isinstance(cell, dict):
            cell = [cell]
        if isinstance(cell, list) and not all(isinstance(part, dict) and "type" in part for part in cell):
            return messages_in(cell, where)
        return turns_in(cell, "assistant", where, is_csv=self._is_csv)

    def _prompt(self, cells: dict[str, Any], where: str) -> list[Message]:
        """Returns the messages in a row's prompt column, or none if it is empty."""
        if cells.get("prompt") in (None, "", []):
            return []
        if self.names["prompt"].casefold() in usual_columns.MESSAGES:
            return messages_in(cells["prompt"], where)
        return prompt_in(cells, self.names["prompt"], where, is_csv=self._is_csv)

    def _is_plain(self, prompt: list[Message], where: str) -> bool:
        """Returns `data.plain_text`. If that is null, it raises for a prompt that has a template's markers."""
        if self._plain_text is None and (found := _FORMATTED.search(prompt[0]["content"])):
            true, false = ("`data.plain_text`=true", "`data.plain_text`=false")
            if not self._is_training:
                true, false = "--plain-text true", "--plain-text false"
            raise TrainError(
                f"{where}: the prompt has {found[0].strip()!r}, so it seems to be formatted already. Add {true} to "
                f"take prompts as they are, or {false} to put them into the chat template."
            )
        return bool(self._plain_text)

    def _plain(self, pair: Comparison, cells: Mapping[str, Any]) -> Comparison:
        """Returns a pair of plain texts. Raises if the row has a part that only a chat template could write."""
        if role := next((role for role in _ONLY_FOR_CHATS if cells.get(role) not in (None, "", [])), None):
            raise TrainError(
                f"{pair.where}: these texts are joined with no chat template, so {self.names[role]!r} would not reach "
                "the model. Write it into the prompt, or give the prompt as messages."
            )
        return pair


def _answer_columns(given: ComparisonColumns) -> dict[str, Column]:
    """Returns the columns of the chosen and the rejected answer, by the user's names or the usual ones."""
    return {
        role: Column([name] if (name := getattr(given, role)) else usual, f"`data.columns.{role}`")
        for role, usual in ANSWERS.items()
    }


def _is_text(cell: Any, turns: list[Message]) -> bool:
    return turns == [{"role": "assistant", "content": str(cell)}]


def _split_texts(where: str, chosen: str, rejected: str) -> Comparison:
    """Returns two whole texts with their common start as the prompt. A space that ends it goes to the answers."""
    length = len(os.path.commonprefix([chosen[:-1], rejected[:-1]]).removesuffix(" "))  # noqa: RUF071 (no paths)
    return Comparison(where, chosen[:length], [chosen[length:], rejected[length:]])


def _split_conversations(
    prompt: list[Message], answers: list[list[Message]], where: str
) -> tuple[list[Message], list[list[Message]]]:
    """Returns the prompt and the answers. If those are whole conversations, their common messages join the prompt."""
    chosen, rejected = answers
    if chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        # Some datasets repeat the conversations' question in a column of its own.
        prompt = [
            one for one in prompt if not any(contains(t["content"], one["content"].strip()) for t in chosen)
        ]
        common = 0
        while common < min(len(chosen), len(rejected)) - 1 and chosen[common] == rejected[common]:
            common += 1
        prompt, answers = prompt + chosen[:common], [chosen[common:], rejected[common:]]
    if any(turns[-1]["role"] != "assistant" for turns in answers):
        raise TrainError(
            f"{where}: an answer does not end with the assistant's message. Correct or remove the row."
        )
    if any(turns[0]["role"] != "assistant" for turns in answers):
        raise TrainError(f"{where}: the two answers follow different prompts. Correct or remove the row.")
    if not prompt or prompt[-1]["role"] == "assistant":
        raise TrainError(
            f"{where}: no question comes before the answers. Add a user's message, or remove the row."
        )
    return prompt, answers


def _margin_in(cell: Any, where: str) -> float:
    margin = number_in(label_name(cell) or "0")
    if margin is None:
        raise TrainError(f"{where}: the margin is {str(cell)[:40]!r}. Give a number, or leave it empty.")
    return margin
