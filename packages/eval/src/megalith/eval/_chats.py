"""Finds the text to score in a conversation: its last answer, without the reasoning."""

from typing import Any

from megalith.eval._common.cells import parse_cell
from megalith.eval._errors import EvalError

_ASSISTANTS = ("assistant", "gpt", "chatgpt", "bot", "model", "function_call")


def messages_in(cell: Any) -> list[dict[str, Any]] | None:
    """Returns the messages that a cell holds, or None if it is no conversation."""
    value = parse_cell(cell)
    if isinstance(value, list) and value and all(isinstance(one, dict) and _role(one) for one in value):
        return value
    return None


def last_answer(messages: list[dict[str, Any]]) -> str:
    answers = [
        one for one in messages if _role(one) in _ASSISTANTS and str(one.get("weight")) not in ("0", "0.0")
    ]
    if not answers:
        raise EvalError("the chat has no assistant's message to score against; add one, or remove the row")
    if (
        answers[-1].get("tool_calls")
        or answers[-1].get("function_call")
        or _role(answers[-1]) == "function_call"
    ):
        raise EvalError(
            "the last answer is a tool call, whose text depends on the chat template; score the file that "
            "`megalith test --predictions` writes"
        )
    return without_reasoning(content_of(answers[-1]))


def content_of(message: dict[str, Any]) -> str:
    content = message.get("content") or message.get("value") or ""
    parts = content if isinstance(content, list) else [content]
    return "".join(str(part.get("text") or "" if isinstance(part, dict) else part) for part in parts)


def without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _role(message: dict[str, Any]) -> str:
    return str(message.get("role") or message.get("from") or "").strip().casefold()
