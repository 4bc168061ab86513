"""Brings messages and tools into one form, whichever way a dataset spells them."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from megalith.tokenize.errors import TokenizerError

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning", "thought")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SHORT_ID = 9
_CALL_KEYS = ("id", "call_id", "index", "type", "function", "name", *_ARGUMENT_KEYS)


def standard_message(message: Mapping[str, Any]) -> Message:
    """Returns the message with a `content`, any reasoning under one key, and each call's arguments as an object."""
    fields: Message = {"content": ""} | {key: value for key, value in message.items() if value is not None}
    reasoning = [text for key in REASONING_KEYS if (text := fields.pop(key, None))]
    if reasoning:
        fields[REASONING] = "\n\n".join(dict.fromkeys(map(str, reasoning)))
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = [_standard_call(call) for call in calls]
    return fields


def standard_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Wraps a bare description of a function as OpenAI and transformers do."""
    if "function" in tool:
        return {"type": "function", **tool}
    return {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool


def _standard_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a tool call in OpenAI's form. Raises if it has a key that this form would drop."""
    function = call.get("function") or call
    unknown = [key for key, value in (*call.items(), *function.items()) if value and key not in _CALL_KEYS]
    if unknown or sum(bool(function.get(key)) for key in _ARGUMENT_KEYS) > 1:
        raise TokenizerError(
            f"A tool call has {repr(unknown[0]) if unknown else 'two sets of arguments'}, which would not reach the "
            "model. It may have a name, arguments and an id."
        )
    arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), {})
    if isinstance(arguments, str):
        # A code interpreter's argument is plain text, and stays so.
        with suppress(ValueError, RecursionError):
            parsed = json.loads(arguments, strict=False)
            json.dumps(parsed, ensure_ascii=False).encode()  # Half an emoji stays in its escaped form.
            arguments = parsed if isinstance(parsed, dict) else arguments
    return {
        **({"id": call["id"]} if call.get("id") else {}),
        "type": "function",
        "function": {"name": function.get("name"), "arguments": arguments},
    }


def with_short_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Numbers each call that has no id of nine characters, and gives each result the id of its call."""
    found, unanswered, count = [], list[tuple[str | None, str]](), 0
    for message in messages:
        if "tool_calls" in message:
            calls, unanswered = [], []
            for call in message["tool_calls"]:
                count += 1
                short = call["id"] if len(str(call.get("id"))) == _SHORT_ID else f"call{count:05}"
                calls.append(call | {"id": short})
                unanswered.append((call.get("id"), short))
            message = message | {"tool_calls": calls}
        elif message.get("role") == "tool" and unanswered:
            own = next((n for n, (old, _) in enumerate(unanswered) if old == message.get("tool_call_id")), 0)
            message = message | {"tool_call_id": unanswered.pop(own)[1]}
        found.append(message)
    return found


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Applies a function to every text in nested lists and objects, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict | Mapping):
        return {map_texts(change, key): map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(change, item) for item in value]
    return value
