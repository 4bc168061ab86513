"""Reads conversations from tables, in the forms that people publish them."""

import ast
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from megalith.indexed_data import Column, DataError, column_names, read_table
from megalith.train.errors import TrainError
from megalith.train.settings.chat import ChatColumns

Message = dict[str, Any]

_USUAL = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "input"),
    "response": ("response", "completion", "output", "answer"),
}
# ShareGPT's and NeMo's speakers.
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
_KNOWN_ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
_FORM = 'a list such as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


class Conversation(NamedTuple):
    where: str
    """The file and the row."""
    messages: list[Message]
    tools: list[Any] | None


def is_chat_file(file: str) -> bool:
    """Whether it is a table with the usual columns of conversations."""
    with suppress(DataError, TrainError):
        return bool(find_columns(file, ChatColumns()))
    return False


def find_columns(file: str, given: ChatColumns, *, needs_answers: bool = True) -> dict[str, str]:
    """The file's own names for `messages`, or for `prompt` and `response`, and for any `context` of a prompt."""
    wanted = {
        key: Column([name] if (name := getattr(given, key)) else usual, f"`data.columns.{key}`")
        for key, usual in _USUAL.items()
    }
    pair = ["prompt", "response"] if needs_answers else ["prompt"]
    forms = [["messages"]] * (not (given.prompt or given.response)) + [pair] * (not given.messages)
    names: list[str] = []
    for form in forms:
        names = column_names(file, [wanted[key] for key in form])
        found = {key: name for key in form if (name := wanted[key].find(names))}
        if len(found) < len(form):
            continue
        # Alpaca and Dolly keep the text that an instruction is about in a column of its own.
        context = Column(["input", "context"], "").find(names)
        is_bare = not given.prompt and found.get("prompt", "").casefold() in ("instruction", "question")
        return found | ({"context": context} if context and is_bare and context not in found.values() else {})
    if not names:
        raise TrainError(f"{file} has no rows. Give a file with examples.")
    needed = ", or ".join(" and ".join(repr(wanted[key].names[0]) for key in form) for form in forms)
    raise TrainError(
        f"{file} needs the column(s) {needed}, and has {', '.join(repr(name[:40]) for name in names[:10])}. Name "
        "yours in `data.columns.messages`, or in `data.columns.prompt` and `data.columns.response`."
    )


def read_conversations(file: str, found: dict[str, str]) -> Iterator[Conversation]:
    """Each has an answer to learn. `found` is what `find_columns` gave."""
    for where, cells in _rows(file, found):
        if any(value not in (None, "") for value in cells.values()):
            _check_answers((conversation := _conversation(where, cells)).messages, where)
            yield conversation


def read_prompts(file: str, given: ChatColumns) -> Iterator[Conversation]:
    """Every row, without any answer that ends it."""
    for where, cells in _rows(file, find_columns(file, given, needs_answers=False)):
        conversation = _conversation(where, cells)
        while conversation.messages and conversation.messages[-1]["role"] == "assistant":
            conversation.messages.pop()
        if not conversation.messages:
            raise TrainError(f"{where}: there is nothing to answer. Add a user's message, or remove the row.")
        yield conversation


def _rows(file: str, found: dict[str, str]) -> Iterator[tuple[str, dict[str, Any]]]:
    columns = {key: Column([name], f"`data.columns.{key}`") for key, name in found.items()}
    # Any row may have these. Where one lacks them, the reader falls back on the first column.
    first = next(iter(found.values()))
    optional = {"system": ["system", "system_prompt"], "tools": ["tools"], "mask": ["mask"]}
    optional |= {"context": [found["context"]]} if "context" in found else {}
    columns |= {key: Column([*names, first], key) for key, names in optional.items()}
    for row in read_table(file, list(columns.values())):
        cells = dict(zip(columns, row.values, strict=True))
        yield f"{file}, {row.place}", cells | {key: None for key in optional if cells[key] == row.values[0]}


def _conversation(where: str, cells: dict[str, Any]) -> Conversation:
    if "messages" in cells:
        messages = _messages(cells["messages"], cells["mask"], where)
    else:
        messages = _turns(cells["prompt"], "user", where) + _turns(cells.get("response"), "assistant", where)
        if context := text_of(cells.get("context"), where).strip():
            messages[0]["content"] += f"\n\n{context}"
    system = text_of(cells["system"], where)
    if system.strip() and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    tools = _parsed(cells["tools"]) or None
    if not isinstance(tools, list | None):
        raise TrainError(f"{where}: 'tools' must be a list of the tools' descriptions.")
    return Conversation(where, messages, tools)


def text_of(value: Any, where: str) -> str:
    """A number is spelt out, a missing value is empty, and parts of the type "text" are joined."""
    if isinstance(value, list) and all(
        isinstance(part, dict) and part.get("type") == "text" for part in value
    ):
        return "".join(text_of(part.get("text"), where) for part in value)
    if not isinstance(value, str | int | float | None):
        raise TrainError(f"{where}: {str(value)[:40]} is no text. Put the text alone there.")
    text = "" if value is None else str(value)
    # Halves of emoji, which JSON can spell but no tokenizer takes.
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _parsed(value: Any) -> Any:
    """A CSV cell holds a list as JSON, or as pandas prints it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _turns(value: Any, role: str, where: str) -> list[Message]:
    """A prompt or a response may itself be messages."""
    if isinstance(value, list) and value and all(isinstance(one, dict) and "role" in one for one in value):
        return _messages(value, None, where)
    return [{"role": role, "content": text_of(value, where)}]


def _messages(value: Any, mask: Any, where: str) -> list[Message]:
    """NeMo's `mask` names the speakers who are not trained."""
    turns = _parsed(value) or []
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise TrainError(f"{where}: {str(value)[:40]!r} is no conversation. Give {_FORM}.")
    masked = mask.casefold().split(",") if isinstance(mask, str) and mask else []
    messages = []
    for number, turn in enumerate(turns, 1):
        fields = {str(key).casefold(): item for key, item in turn.items() if item is not None}
        speaker = str(fields.pop("role", None) or fields.pop("from", "")).strip().casefold()
        role = _ROLES.get(speaker, speaker)
        if masked and role and role != "system":
            role = "user" if speaker in masked else "assistant"
        if role not in _KNOWN_ROLES:
            raise TrainError(
                f"{where}: message {number} has {f'the role {speaker[:40]!r}' if speaker else 'no role'}. "
                "Give it one of system, user, assistant and tool."
            )
        if not ({"content", "value", "tool_calls"} & fields.keys()):
            raise TrainError(f"{where}: message {number} has no content. Fill it in, or remove the row.")
        content = text_of(fields.pop("content", fields.pop("value", None)), where)
        messages.append({"role": role, "content": content, **fields})
    return messages


def _check_answers(messages: Sequence[Message], where: str) -> None:
    answers = [one for one in messages if one["role"] == "assistant" and one.get("weight", 1) != 0]
    if not answers:
        raise TrainError(
            f"{where}: the chat has no answer to learn. Add an assistant's message, or remove the row."
        )
    if not all(answer["content"].strip() or answer.get("tool_calls") for answer in answers):
        raise TrainError(f"{where}: an answer is empty. Fill it in, or remove the row.")
