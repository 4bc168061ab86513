"""Reads a table's rows as conversations."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from megalith.indexed_data import Column, DataError, class_names, column_names, read_table, table_format
from megalith.tokenize import REASONING_KEYS
from megalith.train._common import usual_columns
from megalith.train._common.chats import answer_turns
from megalith.train.errors import TrainError
from megalith.train.tasks.chat.messages import (
    Message,
    content_in,
    drop_filler_arguments,
    history_in,
    messages_in,
    tools_in,
    turns_in,
)
from megalith.train.tasks.chat.settings import ChatColumns
from megalith.train.tasks.shared.cells import contains, label_name, texts_in
from megalith.train.tasks.shared.unread import Meaning, UnreadColumns, ignore_option

_USUAL = {
    "messages": usual_columns.MESSAGES,
    "prompt": usual_columns.PROMPT,
    "response": usual_columns.RESPONSE,
}
# Any row may have these.
_OPTIONAL = {"system": ("system", "system_prompt"), "tools": ("tools", "functions"), "mask": ("mask",)}
_BESIDE_A_PROMPT = {
    "context": ("input", "context", "passage"),
    "history": ("history",),
    "reasoning": REASONING_KEYS,
}
_MEANINGS = [
    Meaning(
        "system(_prompt|_message|_instruction)?",
        "a system message",
        "Make it the conversation's first message",
    ),
    Meaning(
        r"(\w+_)?history|contexts?|passages?|documents?|article|paragraph|schema",
        "text that the answer depends on",
        "Write it into the messages",
    ),
    Meaning(
        r"reasoning(_content)?|thinking|thoughts?|(\w+_)?cot|chain_of_thought",
        "the reasoning",
        "Put it before the answer, between <think> and </think>",
    ),
    Meaning("tool_calls|function_call", "tool calls", "Put them in the assistant's message"),
    Meaning("chat_template_kwargs", "settings for the template", "Set them in the template itself"),
    Meaning("rejected(_response)?", "a worse answer, for preference tuning", "Keep only the better answers"),
    Meaning("label|kto_tag", "a mark that the answer is bad", "Remove those rows", only_when_false=True),
]
_MORE_PROMPT = "prompt|instruction|question|query|input|context|passage"


class Conversation(NamedTuple):
    where: str
    """The file and the row."""
    messages: list[Message]
    tools: list[Any] | None


def is_chat_file(file: str, given: ChatColumns | None = None, *, needs_answers: bool = True) -> bool:
    """Returns whether it is a table with the usual columns of conversations, or with those that are given."""
    with suppress(DataError, TrainError):
        return bool(_needed_columns(file, given or ChatColumns(), needs_answers, every_row=False))
    return False


def columns_like_training(
    file: str, learnt: ChatColumns, options: Mapping[str, str], *, needs_answers: bool = True
) -> ChatColumns:
    """Returns the columns that --column names by role; or else training's, unless the file has only the usual ones."""
    ignored = [*(learnt.ignore or ()), *filter(None, options.get("ignore", "").split(","))] or None
    named = {role: name for role, name in options.items() if role != "ignore"}
    has_learnt, has_usual = (is_chat_file(file, one, needs_answers=needs_answers) for one in (learnt, None))
    chosen = ChatColumns(**named) if named or (has_usual and not has_learnt) else learnt
    return chosen.model_copy(update={"ignore": ignored})


class ChatTable:
    """A file of conversations. `is_training` says whether messages name settings, or a command's options."""

    def __init__(
        self, file: str, given: ChatColumns, *, needs_answers: bool = True, is_training: bool = False
    ) -> None:
        self._file, ignored = file, given.ignore or []
        self._is_delimited = table_format(file) in ("csv", "tsv")
        names, keys = _needed_columns(file, given, needs_answers, every_row=True)
        self._columns = {role: Column([name], f"`data.columns.{role}`") for role, name in names.items()}
        optional: dict[str, Sequence[str]] = dict(_OPTIONAL)
        if "prompt" in names:
            optional |= _BESIDE_A_PROMPT | ({"context": [given.context]} if given.context else {})
        elif needs_answers:  # It answers a conversation that ends in a question.
            optional |= {"response": _USUAL["response"]}
        for role, usual in optional.items():
            taken = {*names.values(), *(Column([name], "").find(keys) for name in ignored)}
            column = Column(usual, f"`data.columns.{role}`")
            if name := column.find([key for key in keys if key not in taken]):
                names[role], self._columns[role] = name, Column([name], column.option, optional=True)
            elif role == "context" and given.context:
                self._columns[role] = column  # Reading it says which columns there are.
        is_formatted = not given.prompt and names.get("prompt", "").casefold() == "prompt"
        self._instruction = Column(["instruction", "question"], "").find(keys) if is_formatted else None
        self._is_training = is_training
        self.names = names
        """The file's own name for each column that is read, by its role."""
        option = "`data.columns.context`={name}" if is_training else "--column context={name}"
        more = Meaning(_MORE_PROMPT, "a part of the prompt", f"Add {option} to put it after the prompt")
        meanings = [more] * ("prompt" in names) + _MEANINGS
        self._unread = UnreadColumns(keys, meanings, names.values(), ignored, ignore_option(is_training))
        response = self._columns.get("response")
        self._answer_names = {
            str(n): name for n, name in enumerate(class_names(file, response) if response else ())
        }

    def conversations(self) -> Iterator[Conversation]:
        """Yields every row that is not empty. Each has an answer to learn."""
        for where, cells in self._rows():
            if any(value not in (None, "") for value in cells.values()):
                conversation = self._conversation(where, cells)
                _check_answers(conversation.messages, where)
                yield conversation

    def prompts(self) -> Iterator[Conversation]:
        """Yields every row, without any answer that ends it."""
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
        columns = self._columns | self._unread.columns
        for row in read_table(self._file, list(columns.values())):
            yield f"{self._file}, {row.place}", dict(zip(columns, row.values, strict=True))

    def _conversation(self, where: str, cells: dict[str, Any]) -> Conversation:
        if "messages" in cells:
            messages = messages_in(cells["messages"], where, cells.get("mask"))
            if cells.get("response") not in (None, "") and messages and messages[-1]["role"] != "assistant":
                messages += self._response(where, cells)
        else:
            messages = (
                history_in(cells.get("history"), where)
                + self._prompt(where, cells)
                + self._response(where, cells)
            )
            self._refuse_leak(where, messages)
        system = content_in(cells.get("system"), where)
        own = [message for message in messages if message["role"] in ("system", "developer")]
        if system.strip() and not own:
            messages.insert(0, {"role": "system", "content": system})
        elif system.strip() and not any(system.strip() in message["content"] for message in own):
            own[0]["content"] = f"{system}\n\n{own[0]['content']}".strip()
        tools = tools_in(cells.get("tools"), where)
        drop_filler_arguments(messages, tools)
        if self._unread.columns:
            self._unread.check(where, cells, list(texts_in(messages)))
        return Conversation(where, messages, tools or None)

    def _refuse_leak(self, where: str, messages: Sequence[Message]) -> None:
        """Beside `instruction`, a column named `prompt` often holds the whole example, already formatted."""
        answer = messages[-1]["content"].strip()
        if self._instruction and answer and messages[-2]["content"].rstrip().endswith(answer):
            setting = "`data.columns.{}`={}" if self._is_training else "--column {}={}"
            raise TrainError(
                f"{where}: the column {self.names['prompt']!r} ends with the answer, so the model would only copy it. "
                f"Add {setting.format('prompt', self._instruction)} {setting.format('ignore', self.names['prompt'])}."
            )

    def _prompt(self, where: str, cells: dict[str, Any]) -> list[Message]:
        """Alpaca and Dolly keep the text that an instruction is about in a column of its own."""
        turns, context = (
            turns_in(cells["prompt"], "user", where, self._is_delimited),
            content_in(cells.get("context"), where).strip(),
        )
        is_bare = self.names["prompt"].casefold() in ("instruction", "question")
        if context and (is_bare or not contains(turns[-1]["content"], context)):
            turns[-1]["content"] += f"\n\n{context}"
        return turns

    def _response(self, where: str, cells: dict[str, Any]) -> list[Message]:
        cell = cells.get("response")
        turns = turns_in(
            self._answer_names.get(label_name(cell), cell) if self._answer_names else cell,
            "assistant",
            where,
            self._is_delimited,
        )
        reasoning = content_in(cells.get("reasoning"), where).strip()
        if reasoning and reasoning not in turns[-1]["content"]:
            turns[-1][REASONING_KEYS[0]] = reasoning
        return turns


def _needed_columns(
    file: str, given: ChatColumns, needs_answers: bool, every_row: bool
) -> tuple[dict[str, str], list[str]]:
    """Returns the file's own names for `messages`, or for `prompt` and `response`; and all of its columns."""
    wanted = {
        role: Column([name] if (name := getattr(given, role)) else usual, f"`data.columns.{role}`")
        for role, usual in _USUAL.items()
    }
    pair = ["prompt", "response"] if needs_answers else ["prompt"]
    forms = [["messages"]] * (not (given.prompt or given.response or given.context)) + [pair] * (
        not given.messages
    )
    keys: list[str] = []
    for form in forms:
        columns = [wanted[role] for role in form]
        keys = column_names(file, columns)
        usable = [key for key in keys if key not in (given.ignore or ())]
        found = {role: name for role in form if (name := wanted[role].find(usable))}
        if len(found) == len(form):
            return found, column_names(file, columns, every_row=True) if every_row else keys
    if not keys:
        raise TrainError(f"{file} has no rows. Give a file with examples.")
    needed = ", or ".join(" and ".join(repr(wanted[role].names[0]) for role in form) for form in forms)
    raise TrainError(
        f"{file} needs the column(s) {needed}, and has {', '.join(repr(key[:40]) for key in keys[:10])}. Name "
        "yours in `data.columns.messages`, or in `data.columns.prompt` and `data.columns.response`."
    )


def _check_answers(messages: Sequence[Message], where: str) -> None:
    answers = [messages[turn] for turn in answer_turns(messages)]
    if not answers:
        raise TrainError(
            f"{where}: the chat has no answer to learn. Add an assistant's message, or remove the row."
        )
    if not all(answer["content"].strip() or answer.get("tool_calls") for answer in answers):
        raise TrainError(f"{where}: an answer is empty. Fill it in, or remove the row.")
