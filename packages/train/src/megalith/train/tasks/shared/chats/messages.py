"""Reads a table's cell as messages, in the forms that people publish them, and gives them transformers' form.

Each function's `where` is the file and the row, for error messages.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from megalith.indexed_data import DataError, read_cell
from megalith.tokenize import REASONING_KEYS, split_reasoning
from megalith.train._common.chats import CALL_SPEAKERS, ROLES, WEIGHT_KEYS
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.cells import is_false, label_name, text_of
from megalith.train.tasks.shared.chats.tools import calls_in

Message = dict[str, Any]
"""A `role` and a `content`, and perhaps `tool_calls`, reasoning, or a `weight` of 0 if it is not to be trained."""

_KNOWN_ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
_CONTENT_KEYS = {"content", "value", "tool_calls", "function_call"}
_UNREAD_KEYS = (
    "tools",
    "functions",
    "function_calls",
    "refusal",
    "attachments",
    "images",
    "audio",
    "documents",
)
_EXAMPLE = 'a list such as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


def messages_in(cell: Any, where: str, mask: Any = None) -> list[Message]:
    """Returns the messages of a whole conversation. NeMo's `mask` names the speakers who are not trained."""
    turns = read_cell(cell, where) or []
    turns = [read_cell(turn, where) for turn in turns] if isinstance(turns, list) else [None]
    if not all(isinstance(turn, dict) for turn in turns):
        raise TrainError(f"{where}: {str(cell)[:40]!r} is no conversation. Give {_EXAMPLE}.")
    masked = mask.casefold().split(",") if isinstance(mask, str) and mask else []
    return [_message(turn, masked, f"{where}: message {number}") for number, turn in enumerate(turns, 1)]


def turns_in(cell: Any, role: str, where: str, *, is_csv: bool) -> list[Message]:
    """Returns a prompt or a response as messages. The cell is one text in that role, or is messages already.

    A CSV or TSV file cannot hold lists, so there a text that spells a list of messages stands for them.
    """
    if isinstance(cell, list) and cell and all(isinstance(turn, dict) and "role" in turn for turn in cell):
        return messages_in(cell, where)
    if is_csv and isinstance(cell, str) and cell.startswith("[") and role in cell:
        turns = None
        with suppress(DataError):
            turns = read_cell(cell, where)
        if turns and isinstance(turns, list) and all(map(_is_surely_a_message, turns)):
            return messages_in(turns, where)
    return [{"role": role, "content": content_in(cell, where)}]


def history_in(cell: Any, where: str) -> list[Message]:
    """Returns Alpaca's earlier turns, which are pairs of a question and its answer, or messages."""
    turns = read_cell(cell, where) or []
    if isinstance(turns, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        return [
            {"role": role, "content": content_in(text, where)}
            for pair in turns
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return messages_in(turns, where)


def content_in(value: Any, where: str) -> str:
    """Returns a message's text. A list of parts of the type "text" is joined."""
    if isinstance(value, list) and all(
        isinstance(part, dict) and part.get("type") == "text" for part in value
    ):
        return "".join(text_of(part.get("text"), where, "content") for part in value)
    return text_of(value, where, "content")


def _is_surely_a_message(turn: Any) -> bool:
    return (
        isinstance(turn, dict)
        and turn.get("role") in _KNOWN_ROLES
        and ("content" in turn or "tool_calls" in turn)
    )


def _message(turn: dict[str, Any], masked: Sequence[str], where: str) -> Message:
    """Converts one turn to transformers' form: its role, content, tool calls, reasoning and any weight of 0."""
    fields = {str(key).casefold(): item for key, item in turn.items() if item is not None}
    speaker = str(fields.pop("role", None) or fields.pop("from", "")).strip().casefold()
    role = _role_of(speaker, masked, where)
    if not _CONTENT_KEYS & fields.keys():
        raise TrainError(f"{where} has no content. Fill it in, or remove the row.")
    if unread := [key for key in _UNREAD_KEYS if fields.get(key)]:
        raise TrainError(
            f"{where} has {unread[0]!r}, which would not reach the model. Give tools in the row's 'tools', calls in "
            "'tool_calls', and anything else in the content."
        )

    content = fields.pop("content", fields.pop("value", None))
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if speaker in CALL_SPEAKERS and not calls:  # ShareGPT has the call as the content.
        content, calls = None, content
        if isinstance(calls, str):
            fields[REASONING_KEYS[0]], calls = split_reasoning(calls)
    elif role in ("tool", "ipython") and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)

    message = {"role": role, "content": content_in(content, where), **fields}
    if calls := calls_in(calls, where):
        message["tool_calls"] = calls
    for key in message.keys() & REASONING_KEYS:
        message[key] = content_in(message[key], where)
    for key in message.keys() & WEIGHT_KEYS:
        if is_false(weight := message.pop(key)):
            message["weight"] = 0
        elif label_name(weight).casefold() not in ("1", "true", ""):
            raise TrainError(f"{where} has the {key} {str(weight)[:20]}. Give 1 to train it, or 0 not to.")
    return message


def _role_of(speaker: str, masked: Sequence[str], where: str) -> str:
    """Returns a speaker's standard role. If `masked` names speakers, they are users and the rest assistants."""
    role = ROLES.get(speaker, speaker)
    if masked and role and role != "system":
        role = "user" if speaker in masked else "assistant"
    if role not in _KNOWN_ROLES:
        problem = f"the role {speaker[:40]!r}" if speaker else "no role"
        raise TrainError(f"{where} has {problem}. Give it one of system, user, assistant and tool.")
    return role
