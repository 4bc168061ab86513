"""Splits a chat into the prompt that a model is given and the answer that it is scored against."""

from typing import Any

from megalith.eval._common.cells import parse_cell
from megalith.eval._common.chats import CALL_SPEAKERS, ROLES, WEIGHT_KEYS, answer_turns, split_reasoning
from megalith.eval.errors import EvalError

Message = dict[str, Any]

_FALSE = {"0", "0.0", "false", "no"}


def messages_in(cell: Any) -> list[Message] | None:
    """Returns a cell's messages, each with `role`, `content`, `weight` and `is_call`, or None if it is no chat."""
    value = parse_cell(cell)
    if not (isinstance(value, list) and value and all(isinstance(one, dict) for one in value)):
        return None
    messages = list(map(_standard_message, value))
    return messages if all(message["role"] for message in messages) else None


def last_answer(messages: list[Message]) -> str:
    """Returns the text of the last answer that is trained, without its reasoning."""
    if not (turns := answer_turns(messages)):
        raise EvalError("the chat has no assistant's message to score against; add one, or remove the row")
    answer = messages[turns[-1]]
    if answer["is_call"]:
        raise EvalError(
            "the last answer is a tool call, whose text depends on the chat template; score the file that "
            "`megalith test --predictions` writes"
        )
    return split_reasoning(answer["content"])[1]


def prompt_texts(messages: list[Message]) -> list[str]:
    """Returns the texts before any answer that ends the chat.

    Tool calls and their results are left out, since `megalith predict` writes them in another form.
    """
    if messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return [one["content"] for one in messages if not (one["is_call"] or one["role"] in ("tool", "ipython"))]


def _standard_message(message: Message) -> Message:
    """Returns a message in any known spelling as its role, content, weight and whether it calls a tool."""
    fields = {key.casefold(): value for key, value in message.items() if isinstance(key, str)}
    speaker = str(fields.get("role") or fields.get("from") or "").strip().casefold()
    content = fields.get("content") or fields.get("value") or ""
    if not isinstance(content, str):
        parts = content if isinstance(content, list) else [content]
        content = "".join(str((part.get("text") or "") if isinstance(part, dict) else part) for part in parts)
    weights = [str(fields[key]).casefold() for key in fields if key in WEIGHT_KEYS]
    return {
        "role": ROLES.get(speaker, speaker),
        "content": content,
        "weight": int(_FALSE.isdisjoint(weights)),
        "is_call": bool(fields.get("tool_calls") or fields.get("function_call")) or speaker in CALL_SPEAKERS,
    }
