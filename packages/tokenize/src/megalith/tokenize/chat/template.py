"""Renders a chat template, and learns the form in which it takes messages by rendering small conversations."""

import json
import os
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from megalith.tokenize._common.chats import END_THINK, THINK
from megalith.tokenize.chat import sandbox
from megalith.tokenize.chat.messages import (
    REASONING,
    REASONING_KEYS,
    Message,
    Messages,
    Tools,
)
from megalith.tokenize.chat.sandbox import Span
from megalith.tokenize.errors import TokenizerError

MARKER = re.compile(r"<<?[^<>\s]{1,60}>>?|\[/?[A-Z_]{1,40}\]")
"""Text such as <|im_end|>, </think> or [INST]."""

# These stand for a message's text. A template has no reason to print them.
_FIRST, _SECOND = "\ufdd2", "\ufdd6"
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": _FIRST}
_CALL_ID = "call12345"  # Mistral takes only ids of nine characters.
_OTHER_ROLES = {"developer": "system", "ipython": "tool"}


class CallForm(NamedTuple):
    """Describes how a template takes a tool call, and what it writes around one."""

    arguments_as_text: bool = False
    empty_content: str | None = ""
    opening: str = ""
    """The text from the start of the answer to the function's name."""
    closing: str = ""
    """The last marker after the arguments."""
    needs_short_ids: bool = False


class Template:
    """Holds one Jinja chat template, and what has been learnt about it."""

    def __init__(self, source: str, variables: Mapping[str, str], now: datetime) -> None:
        sandbox.compiled(source)
        self.source, self._variables, self._now = source, variables, now
        self.markers = sorted(set(MARKER.findall(source)))
        """The markers in the template's source. It can cut a message apart only at one of these."""

    def render(
        self, messages: Messages, tools: Tools = None, prompts: bool = False
    ) -> tuple[str, list[Span]]:
        """Returns the text, and its {% generation %} spans. With `prompts`, it ends by asking for an answer."""
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompts}
        return sandbox.render(self.source, {**self._variables, **given}, self._now)

    def adapt(self, message: Message) -> Message:
        """Returns a standard message in the form that this template reads."""
        message = dict(message)
        if message.get("role") in _OTHER_ROLES:
            message["role"] = self._roles[message["role"]]
        if REASONING in message:
            if self._reasoning_key:
                message[self._reasoning_key] = message.pop(REASONING)
            elif END_THINK in self.markers:
                message["content"] = f"{THINK}\n{message.pop(REASONING)}\n{END_THINK}\n\n{message['content']}"
        if self.opening.rstrip().endswith(THINK) and str(message["content"]).startswith(THINK):
            # The prompt opens the reasoning, so an answer's must start as that does.
            lead = self.opening[self.opening.rindex(THINK) :]
            message["content"] = lead + message["content"].removeprefix(THINK).lstrip("\n")
        if "tool_calls" in message:
            message = _with_calls_as(self.calls, message)
        return message

    @cached_property
    def opening(self) -> str:
        """Returns the generation prompt: the text that the template adds to ask for an answer."""
        closed, opened = (self._try([_QUESTION], prompts) for prompts in (False, True))
        return opened[shared_length(closed, opened) :]

    @cached_property
    def answer_openings(self) -> list[str]:
        """Returns the texts after which an answer starts in a whole conversation, longest first.

        The prompt may go on further than a past answer's header does, as where it opens the reasoning.
        """
        prompt, whole = self._try([_QUESTION], True), self._try([_QUESTION, _ANSWER])
        header = prompt[len(prompt) - len(self.opening) : shared_length(prompt, whole)]
        return [text for text in dict.fromkeys((self.opening, header)) if text.strip()]

    @cached_property
    def before_content(self) -> str:
        """Returns what a model writes between the prompt and its answer's text, such as empty reasoning."""
        return self._after_prompt(self._try([_QUESTION, _ANSWER]).partition(_FIRST)[0])

    @cached_property
    def after_reasoning(self) -> str:
        """Returns the text between an answer's reasoning and its content."""
        text = self._try(
            [_QUESTION, self.adapt({"role": "assistant", "content": _SECOND, REASONING: _FIRST})]
        )
        return text.partition(_FIRST)[2].rpartition(_SECOND)[0]

    @cached_property
    def closing(self) -> str:
        """Returns the text that the template puts after a last answer."""
        closing = self._try([_QUESTION, _ANSWER]).partition(_FIRST)[2]
        return closing.rstrip() or closing

    @cached_property
    def keeps_spaces(self) -> bool:
        """Returns whether an answer keeps the white space at its ends."""
        return f"{_FIRST}\t" in self._try([_QUESTION, _ANSWER | {"content": f"{_FIRST}\t"}])

    @cached_property
    def calls(self) -> CallForm:
        """Returns the form in which the template takes a tool call, which is found by trying each form."""
        function = {"name": _FIRST, "arguments": {"key": _SECOND}}
        message: Message = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": _CALL_ID, "type": "function", "function": function}],
        }
        for form in (CallForm(as_text, empty) for empty in ("", None) for as_text in (False, True)):
            before, _, rest = self._try([_QUESTION, _with_calls_as(form, message)]).partition(_FIRST)
            # A template that prints an object without tojson gives Python's spelling, which escapes the stand-in.
            if _SECOND in rest:
                markers = MARKER.findall(rest.partition(_SECOND)[2])
                message["tool_calls"][0]["id"] *= 2
                return form._replace(
                    needs_short_ids=not self._try([_QUESTION, _with_calls_as(form, message)]),
                    opening=self._after_prompt(before),
                    closing=markers[-1] if markers else "",
                )
        return CallForm()

    @cached_property
    def sample(self) -> str:
        """Returns a rendered conversation with each role that the template takes, and almost no message text."""
        system = {"role": "system", "content": "?"}
        return self._try([system, _QUESTION, _ANSWER]) + self._try([_QUESTION, _ANSWER, _QUESTION], True)

    @cached_property
    def _reasoning_key(self) -> str | None:
        """Returns the key of a message under which the template reads reasoning, if there is one."""
        answer = {"role": "assistant", "content": "?"}
        return next(
            (key for key in REASONING_KEYS if _FIRST in self._try([_QUESTION, answer | {key: _FIRST}])), None
        )

    @cached_property
    def _roles(self) -> dict[str, str]:
        """Maps each rare role to itself if the template prints it, and otherwise to its usual equivalent."""
        probes = {
            "developer": [{"role": "developer", "content": _SECOND}, _QUESTION],
            "ipython": [_QUESTION, _ANSWER, {"role": "ipython", "content": _SECOND}],
        }
        return {
            role: role if _SECOND in self._try(probes[role], True) else usual
            for role, usual in _OTHER_ROLES.items()
        }

    def _after_prompt(self, text: str) -> str:
        """Returns the part of a rendered probe that follows the question and the generation prompt."""
        return text[shared_length(self._try([_QUESTION], True), text) :]

    def _try(self, messages: Messages, prompts: bool = False) -> str:
        """Renders a small test conversation. Returns an empty text if the template refuses it."""
        try:
            return self.render(messages, None, prompts)[0]
        except TokenizerError:
            return ""


def shared_length(one: str, other: str) -> int:
    """Returns the length of the common start of two texts."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are no paths)


def _with_calls_as(form: CallForm, message: Message) -> Message:
    """Returns the message with its tool calls in this form."""

    def adapted(call: dict[str, Any]) -> dict[str, Any]:
        """Returns a tool call with its arguments as a JSON string, if the template wants them so."""
        arguments = call["function"]["arguments"]
        if not form.arguments_as_text or isinstance(arguments, str):
            return call
        return call | {
            "function": call["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        }

    calls = [adapted(call) for call in message["tool_calls"]]
    return message | {"content": message["content"] or form.empty_content, "tool_calls": calls}
