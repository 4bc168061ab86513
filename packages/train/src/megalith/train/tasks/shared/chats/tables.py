"""Reads a table's rows as conversations."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from megalith.indexed_data import class_names, read_table, table_format
from megalith.tokenize import REASONING_KEYS
from megalith.train._common.chats import answer_turns
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.cells import contains, label_name, texts_in
from megalith.train.tasks.shared.chats.columns import find_columns, unread_kinds
from megalith.train.tasks.shared.chats.messages import (
    Message,
    content_in,
    history_in,
    messages_in,
    turns_in,
)
from megalith.train.tasks.shared.chats.settings import ChatColumns
from megalith.train.tasks.shared.chats.tools import drop_filler_arguments, tools_in
from megalith.train.tasks.shared.columns import column_setting, find_column
from megalith.train.tasks.shared.unread_columns import UnreadColumns

# A column with one of these names holds only the question, and never a prompt that is already formatted.
_BARE_PROMPTS = ("instruction", "question")


class Conversation(NamedTuple):
    """One row of a table."""

    where: str
    """The file and the row, for error messages."""
    messages: list[Message]
    tools: list[Any] | None


class ChatTable:
    """A file of conversations. With `is_training`, its error messages name settings, and otherwise options."""

    def __init__(
        self, file: str, given: ChatColumns, *, needs_answers: bool = True, is_training: bool = False
    ) -> None:
        self._file = file
        self._is_training = is_training
        self._is_csv = table_format(file) in ("csv", "tsv")
        self._columns, keys = find_columns(file, given, needs_answers)
        self.names = {role: column.names[0] for role, column in self._columns.items()}
        """The file's own name for each column that is read, by its role."""
        self._unread = UnreadColumns(
            keys,
            unread_kinds("prompt" in self.names, is_training, needs_answers),
            read=self.names.values(),
            ignored=given.ignore or (),
            is_training=is_training,
        )
        may_be_formatted = not given.prompt and self.names.get("prompt", "").casefold() == "prompt"
        self._bare_prompt_column = find_column(_BARE_PROMPTS, keys) if may_be_formatted else None
        # Parquet may store a column of answers as class numbers, with their names in its schema.
        answers = class_names(file, self._columns["response"]) if "response" in self._columns else []
        self._answer_by_number = {str(number): answer for number, answer in enumerate(answers)}

    def conversations(self) -> Iterator[Conversation]:
        """Yields every row that is not empty. Raises for one that has no answer to learn."""
        for where, cells in self._rows():
            if any(value not in (None, "") for value in cells.values()):
                conversation = self._conversation(where, cells)
                _check_answers(conversation.messages, where)
                yield conversation

    def prompts(self) -> Iterator[Conversation]:
        """Yields every row, without the answer that ends it, if it has one."""
        for where, cells in self._rows():
            conversation = self._conversation(where, cells)
            messages = conversation.messages
            if messages and messages[-1]["role"] == "assistant":
                messages.pop()
            if not messages:
                raise TrainError(
                    f"{where}: there is nothing to answer. Add a user's message, or remove the row."
                )
            yield conversation

    def _rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each row's place, and its cells by role."""
        columns = self._columns | self._unread.columns
        for row in read_table(self._file, list(columns.values())):
            yield f"{self._file}, {row.place}", dict(zip(columns, row.values, strict=True))

    def _conversation(self, where: str, cells: dict[str, Any]) -> Conversation:
        """Builds a row's conversation from its messages, or else from its history, prompt and response."""
        if "messages" in cells:
            messages = messages_in(cells["messages"], where, cells.get("mask"))
            is_unanswered = messages and messages[-1]["role"] != "assistant"
            if is_unanswered and cells.get("response") not in (None, ""):
                messages += self._response(where, cells)
        else:
            messages = history_in(cells.get("history"), where)
            messages += prompt_in(cells, self.names["prompt"], where, is_csv=self._is_csv)
            messages += self._response(where, cells)
            self._refuse_leaked_answer(where, messages)
        conversation = with_system_and_tools(messages, cells, where)
        if self._unread.columns:
            self._unread.check(where, cells, list(texts_in(messages)))
        return conversation

    def _response(self, where: str, cells: dict[str, Any]) -> list[Message]:
        """Returns the response, with any reasoning that has a column of its own."""
        cell = cells.get("response")
        if self._answer_by_number:
            cell = self._answer_by_number.get(label_name(cell), cell)
        turns = turns_in(cell, "assistant", where, is_csv=self._is_csv)
        reasoning = content_in(cells.get("reasoning"), where).strip()
        if reasoning and reasoning not in turns[-1]["content"]:
            turns[-1][REASONING_KEYS[0]] = reasoning
        return turns

    def _refuse_leaked_answer(self, where: str, messages: Sequence[Message]) -> None:
        """Raises if the prompt ends with the answer. Beside `instruction`, `prompt` often holds the whole example."""
        answer = messages[-1]["content"].strip()
        if self._bare_prompt_column and answer and messages[-2]["content"].rstrip().endswith(answer):
            formatted = self.names["prompt"]
            read_bare = column_setting("prompt", self._bare_prompt_column, self._is_training)
            raise TrainError(
                f"{where}: the column {formatted!r} ends with the answer, so the model would only copy it. "
                f"Add {read_bare} {column_setting('ignore', formatted, self._is_training)}."
            )


def prompt_in(cells: dict[str, Any], column: str, where: str, *, is_csv: bool) -> list[Message]:
    """Returns the prompt of that column, followed by the text that Alpaca and Dolly keep in a column of its own."""
    turns = turns_in(cells["prompt"], "user", where, is_csv=is_csv)
    context = content_in(cells.get("context"), where).strip()
    if context and (column.casefold() in _BARE_PROMPTS or not contains(turns[-1]["content"], context)):
        turns[-1]["content"] += f"\n\n{context}"
    return turns


def with_system_and_tools(messages: list[Message], cells: dict[str, Any], where: str) -> Conversation:
    """Returns the messages, which it changes in place, with what the row's `system` and `tools` columns hold."""
    add_system_message(messages, content_in(cells.get("system"), where))
    tools = tools_in(cells.get("tools"), where)
    drop_filler_arguments(messages, tools)
    return Conversation(where, messages, tools or None)


def add_system_message(messages: list[Message], system: str) -> None:
    """Puts a system message's text first, unless one of the conversation's own system messages has it already."""
    if not system.strip():
        return
    existing = [message for message in messages if message["role"] in ("system", "developer")]
    if not existing:
        messages.insert(0, {"role": "system", "content": system})
    elif not any(system.strip() in message["content"] for message in existing):
        existing[0]["content"] = f"{system}\n\n{existing[0]['content']}".strip()


def _check_answers(messages: Sequence[Message], where: str) -> None:
    """Raises if the chat has no answer, or an empty one."""
    answers = [messages[turn] for turn in answer_turns(messages)]
    if not answers:
        raise TrainError(
            f"{where}: the chat has no answer to learn. Add an assistant's message, or remove the row."
        )
    if not all(answer["content"].strip() or answer.get("tool_calls") for answer in answers):
        raise TrainError(f"{where}: an answer is empty. Fill it in, or remove the row.")
