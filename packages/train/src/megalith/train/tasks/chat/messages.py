"""Reads a cell as messages or tools, in the forms that people publish them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from megalith.indexed_data import DataError, read_cell
from megalith.tokenize import REASONING_KEYS, split_reasoning
from megalith.train._common.chats import CALL_SPEAKERS, ROLES, WEIGHT_KEYS
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.cells import is_false, label_name, text_of

Message = dict[str, Any]

_KNOWN_ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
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
_FORM = 'a list such as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


def messages_in(cell: Any, where: str, mask: Any = None) -> list[Message]:
    """Returns the messages of a whole conversation. NeMo's `mask` names the speakers who are not trained."""
    turns = read_cell(cell, where) or []
    turns = [read_cell(turn, where) for turn in turns] if isinstance(turns, list) else [None]
    if not all(isinstance(turn, dict) for turn in turns):
        raise TrainError(f"{where}: {str(cell)[:40]!r} is no conversation. Give {_FORM}.")
    masked = mask.casefold().split(",") if isinstance(mask, str) and mask else []
    return [_message(turn, masked, f"{where}: message {number}") for number, turn in enumerate(turns, 1)]


def turns_in(cell: Any, role: str, where: str, may_be_spelt: bool) -> list[Message]:
    """Returns a prompt or a response as messages. It is a text, or messages already.

    With `may_be_spelt`, the file has no lists, so a text that spells messages in that role's name stands for them.
    """
    turns = cell
    if may_be_spelt and isinstance(cell, str) and cell.startswith("[") and role in cell:
        with suppress(DataError):
            turns = read_cell(cell, where)
    if turns and isinstance(turns, list) and all(_is_message(turn, turns is cell) for turn in turns):
        return messages_in(turns, where)
    return [{"role": role, "content": content_in(cell, where)}]


def _is_message(turn: Any, is_surely_no_text: bool) -> bool:
    if not isinstance(turn, dict) or "role" not in turn:
        return False
    return is_surely_no_text or (
        turn["role"] in _KNOWN_ROLES and bool({"content", "tool_calls"} & turn.keys())
    )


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


def tools_in(cell: Any, where: str) -> list[dict[str, Any]]:
    tools = _objects(cell, where)
    if tools is None:
        raise TrainError(f"{where}: 'tools' must be a list of the tools' descriptions.")
    return [_without_nulls(tool) for tool in tools]


def content_in(value: Any, where: str) -> str:
    """Returns a message's text. Parts of the type "text" are joined."""
    if isinstance(value, list) and all(
        isinstance(part, dict) and part.get("type") == "text" for part in value
    ):
        return "".join(text_of(part.get("text"), where, "content") for part in value)
    return text_of(value, where, "content")


def drop_filler_arguments(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> None:
    """Removes each null argument that its tool does not have. A table that was once Parquet is full of them."""
    functions = [tool.get("function", tool) for tool in tools]
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        function = call.get("function", call)
        arguments = function.get("arguments")
        for known in functions if isinstance(arguments, dict) and None in arguments.values() else ():
            if isinstance(known, dict) and known.get("name") == function["name"]:
                schema = known.get("parameters")
                names = schema.get("properties", {}) if isinstance(schema, dict) else {}
                function["arguments"] = {k: v for k, v in arguments.items() if v is not None or k in names}


def _message(turn: dict[str, Any], masked: Sequence[str], where: str) -> Message:
    fields = {str(key).casefold(): item for key, item in turn.items() if item is not None}
    speaker = str(fields.pop("role", None) or fields.pop("from", "")).strip().casefold()
    role = ROLES.get(speaker, speaker)
    if masked and role and role != "system":
        role = "user" if speaker in masked else "assistant"
    if role not in _KNOWN_ROLES:
        raise TrainError(
            f"{where} has {f'the role {speaker[:40]!r}' if speaker else 'no role'}. "
            "Give it one of system, user, assistant and tool."
        )
    if not ({"content", "value", "tool_calls", "function_call"} & fields.keys()):
        raise TrainError(f"{where} has no content. Fill it in, or remove the row.")
    if unread := [key for key in _UNREAD_KEYS if fields.get(key)]:
        raise TrainError(
            f"{where} has {unread[0]!r}, which would not reach the model. Give tools in the row's 'tools', calls in "
            "'tool_calls', and anything else in the content."
        )
    content = fields.pop("content", fields.pop("value", None))
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if speaker in CALL_SPEAKERS and not calls:
        content, calls = None, content
        if isinstance(calls, str):
            fields[REASONING_KEYS[0]], calls = split_reasoning(calls)
    elif role in ("tool", "ipython") and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message = {"role": role, "content": content_in(content, where), **fields}
    if calls := _calls(calls, where):
        message["tool_calls"] = calls
    for key in message.keys() & REASONING_KEYS:
        message[key] = content_in(message[key], where)
    for key in message.keys() & WEIGHT_KEYS:
        if is_false(weight := message.pop(key)):
            message["weight"] = 0
        elif label_name(weight).casefold() not in ("1", "true", ""):
            raise TrainError(f"{where} has the {key} {str(weight)[:20]}. Give 1 to train it, or 0 not to.")
    return message


def _calls(cell: Any, where: str) -> list[dict[str, Any]]:
    calls = _objects(cell, where)
    functions = [call.get("function") or call for call in calls or ()]
    if calls is None or not all(
        isinstance(one, dict) and isinstance(one.get("name"), str) for one in functions
    ):
        raise TrainError(
            f'{where} has a tool call that cannot be read, {str(cell)[:40]!r}. Give {{"name": ..., "arguments": ...}}.'
        )
    for function in functions:
        if isinstance(arguments := read_cell(function.get("arguments"), where), dict):
            function["arguments"] = arguments
    return [{key: value for key, value in call.items() if value is not None} for call in calls]


def _objects(cell: Any, where: str) -> list[dict[str, Any]] | None:
    """Reads one object or a list of them, any of which may be spelt as text. Returns None for anything else."""
    value = read_cell(cell, where) or []
    items = [read_cell(item, where) for item in (value if isinstance(value, list) else [value])]
    return items if all(isinstance(item, dict) for item in items) else None


def _without_nulls(value: Any) -> Any:
    """A null in a tool's description is a table's filler, unless it is a parameter's default."""
    if isinstance(value, dict):
        return {
            key: _without_nulls(item) for key, item in value.items() if item is not None or key == "default"
        }
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
