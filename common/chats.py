"""What training, tokenizing and scoring must agree on about a chat: its roles, its answers and their reasoning."""

from collections.abc import Mapping, Sequence
from typing import Any

THINK, END_THINK = "<think>", "</think>"

# The speakers of messages whose text is a tool call.
CALL_SPEAKERS = ("function_call", "tool_call")
# The standard role for each name that ShareGPT, NeMo or OpenAI's older format gives a speaker.
ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", *CALL_SPEAKERS), "assistant"),
    **dict.fromkeys(("function", "observation", "tool_response"), "tool"),
}
# The keys by which a dataset says whether a message is trained.
WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask")


def answer_turns(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Returns the positions of the answers that are trained: the assistant's messages whose `weight` is not 0.

    The last of them is the one that is scored.
    """
    return [
        turn
        for turn, message in enumerate(messages)
        if message.get("role") == "assistant" and message.get("weight", 1) != 0
    ]


def split_reasoning(text: str) -> tuple[str, str]:
    """Returns the reasoning that a text has between <think> tags, and the answer that follows it."""
    reasoning, closed, answer = text.rpartition(END_THINK)
    if not closed and text.lstrip().startswith(THINK):
        reasoning, answer = text, ""
    return reasoning.strip().removeprefix(THINK).strip(), answer.strip()
