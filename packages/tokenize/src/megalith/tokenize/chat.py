"""Conversations as token ids, and which of those are the assistant's answers."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from megalith.tokenize import chat_templates
from megalith.tokenize.base import Tokenizer, literal_splitter
from megalith.tokenize.chat_templates import Span
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.framing import Located

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None

_STAND_IN = "\ufdd2"
_PRIVATE_PLANE = 0xF0000
_QUESTION = {"role": "user", "content": "?"}
_ANY_ANSWER = {"role": "assistant", "content": _STAND_IN}

_PLAIN_TEMPLATE = """\
{%- for message in messages %}
{{- message.role | capitalize }}: {{ (message.content or '') | trim }}
{%- if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}
{%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""


class RenderedChat(NamedTuple):
    text: str
    answers: list[Span]
    """Where each answer starts and ends, in characters."""
    literals: list[int]
    """Where the messages themselves spell a special token, which then stays text."""


class EncodedChat(NamedTuple):
    ids: list[int]
    answers: list[Span]
    """Where each answer starts and ends among the ids, with the token that ends its turn."""


def with_plain_chat(tokenizer: Tokenizer) -> Tokenizer:
    """For a model that has no template: lines that start with "User: " and "Assistant: ", and EOS after answers."""
    if tokenizer.eos_id is None:
        raise TokenizerError(
            "The tokenizer has no chat template, and no end-of-sequence token to end an answer."
        )
    has_bos = tokenizer.bos_id is not None and tokenizer.template([])[:1] == [tokenizer.bos_id]
    return tokenizer.with_chat_template("{{- bos_token }}" * has_bos + _PLAIN_TEMPLATE)


class Chat:
    """A tokenizer's chat template. A message is a dict with a `role` and a `content`, as in transformers.

    The spelling of a special token inside a message is ordinary text, unless `allow_special`. `now` is the time
    that a template is told.
    """

    def __init__(
        self, tokenizer: Tokenizer, *, allow_special: bool = False, now: datetime | None = None
    ) -> None:
        if tokenizer.chat_template is None:
            raise TokenizerError("The tokenizer has no chat template.")
        self._tokenizer, self._now = tokenizer, now or datetime.now()
        chat_templates.compiled(tokenizer.chat_template)
        self._variables = {f"{role}_token": token for role, token in tokenizer._roles.items() if token}
        self._special_ids = {tokenizer.token_to_id(token) for token in tokenizer._specials()}
        self._special_ids -= {tokenizer.unk_id} - {tokenizer.eos_id}  # That stands for ordinary text.
        # Each is as long as the spelling that it hides from the template, so places in the text hold.
        spellings = [] if allow_special else tokenizer.special_spellings
        self._hidden = {one: chr(_PRIVATE_PLANE + ord(one[0])) + one[1:] for one in spellings}
        self._shown = {hidden: spelling for spelling, hidden in self._hidden.items()}
        self._any_spelling, self._any_hidden = map(literal_splitter, (self._hidden, self._shown))

    def text(self, messages: Messages, *, add_generation_prompt: bool = False, tools: Tools = None) -> str:
        """What transformers' `apply_chat_template` gives with `tokenize=False`."""
        return self._render(messages, tools, add_generation_prompt)[0]

    def prompt(self, messages: Messages | str, *, tools: Tools = None) -> list[int]:
        """The ids after which a model writes its next answer. A lone string is a user's message."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        text = self.text(self._hide(messages), add_generation_prompt=True, tools=self._hide(tools))
        return self.encode([self._show(text, [])])[0].ids

    def render(self, messages: Messages, *, tools: Tools = None) -> RenderedChat:
        """A whole conversation, for `encode`. An assistant's message with a `weight` of 0 counts as no answer."""
        messages, tools = self._hide(messages), self._hide(tools)
        text, spans = self._render(messages, tools)
        turns = [turn for turn, message in enumerate(messages) if message.get("role") == "assistant"]
        wanted = [turn for turn in turns if messages[turn].get("weight", 1) != 0]
        if len(spans) == len(turns):
            spans = [span for span, turn in zip(spans, turns, strict=True) if turn in wanted]
        elif not spans or wanted != turns:
            spans = [span for turn in wanted if (span := self._find(text, messages, tools, turn))]
        return self._show(text, spans)

    def encode(self, chats: Iterable[RenderedChat]) -> list[EncodedChat]:
        """Many at once are faster."""
        chats, encoded = list(chats), []
        for chat, whole in zip(chats, self._tokenizer._locate([c.text for c in chats], True), strict=True):
            located = self._with_literals(chat, whole) if chat.literals else whole
            starts, ends = ([place[side] for place in located.offsets] for side in (0, 1))
            spans = [
                (bisect_right(ends, start), self._turn_end(chat.text, located, bisect_left(starts, end), end))
                for start, end in chat.answers
            ]
            encoded.append(EncodedChat(located.ids, [(start, end) for start, end in spans if start < end]))
        return encoded

    @cached_property
    def end_id(self) -> int | None:
        """The special token that ends an answer's turn, at which decoding should stop."""
        ids, answers = self.encode([self.render([_QUESTION, {"role": "assistant", "content": "a"}])])[0]
        last = ids[slice(*answers[-1])][::-1] if answers else []
        return next((i for i in last if i in self._special_ids), None)

    def _render(self, messages: Messages, tools: Tools, opens_answer: bool = False) -> tuple[str, list[Span]]:
        templates = self._tokenizer._chat_templates
        template = templates["tool_use" if tools and "tool_use" in templates else "default"]
        given = {"tools": tools, "documents": None, "add_generation_prompt": opens_answer}
        plain = [{key: value for key, value in one.items() if value is not None} for one in messages]
        return chat_templates.render(template, {**self._variables, **given, "messages": plain}, self._now)

    def _find(self, text: str, messages: Messages, tools: Tools, turn: int) -> Span | None:
        """An answer is what changes in the text when another takes its place.

        The usual way, to render ever more of the messages, fails where a template treats the last one differently.
        """
        try:
            other = self.text([*messages[:turn], _ANY_ANSWER, *messages[turn + 1 :]], tools=tools)
        except TokenizerError:  # A tool's result may need the call that went before it.
            other = self.text(messages[:turn], add_generation_prompt=True, tools=tools) + _STAND_IN
            whole_turn = self.text(messages[: turn + 1], tools=tools).rstrip()
            other += text[_shared_length(text, whole_turn) :]
        if other == text:
            return None
        start = _shared_length(text, other)
        end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
        if self._opening and not text.endswith(self._opening, 0, start):
            # What stands between the prompt and the content, such as empty reasoning, is the model's to write.
            prompt = self.text(messages[:turn], add_generation_prompt=True, tools=tools) if turn else text
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        return start, end

    @cached_property
    def _opening(self) -> str:
        """What the template adds to ask for an answer."""
        closed, opened = (self.text([_QUESTION], add_generation_prompt=opens) for opens in (False, True))
        return opened[_shared_length(closed, opened) :]

    @cached_property
    def _closing(self) -> str:
        """What it puts after a last answer."""
        closing = self.text([_QUESTION, _ANY_ANSWER]).rpartition(_STAND_IN)[2]
        return closing.rstrip() or closing

    def _turn_end(self, text: str, located: Located, stop: int, end: int) -> int:
        """Takes an answer, which ends before the token `stop` and the character `end`, on to the end of its turn."""
        ids, offsets = located

        def nearest_mark(places: range) -> int | None:
            for place in places:
                if ids[place] in self._special_ids:
                    return place
                if text[slice(*offsets[place])].strip():
                    break
            return None

        # A special token at its end may be the turn's own, or else part of the answer, as after a tool call.
        is_closed = nearest_mark(range(stop - 1, -1, -1)) is not None
        if (mark := nearest_mark(range(stop, len(ids)))) is not None:
            is_closing = self._closing.lstrip().startswith(text[slice(*offsets[mark])].strip())
            return mark + 1 if is_closing or not is_closed else stop
        if text.startswith(self._closing, end):
            return bisect_left([start for start, _ in offsets], end + len(self._closing))
        return stop

    def _hide(self, value: Any) -> Any:
        return _map_texts(lambda text: self._any_spelling.sub(lambda m: self._hidden[m[0]], text), value)

    def _show(self, text: str, answers: list[Span]) -> RenderedChat:
        literals = [found.start() for found in self._any_hidden.finditer(text)]
        shown = self._any_hidden.sub(lambda found: self._shown[found[0]], text) if literals else text
        return RenderedChat(shown, answers, literals)

    def _with_literals(self, chat: RenderedChat, whole: Located) -> Located:
        """Encodes again, as plain text, each stretch between the template's special tokens that has a literal."""

        def has_literal(start: int, end: int) -> bool:
            return bisect_left(chat.literals, start) < bisect_left(chat.literals, end)

        marks = [
            place
            for place, token in enumerate(whole.ids)
            if token in self._special_ids and not has_literal(*whole.offsets[place])
        ]
        located = Located([], [])
        for before, after in pairwise([-1, *marks, len(whole.ids)]):
            start = whole.offsets[before][1] if before >= 0 else 0
            end = whole.offsets[after][0] if after < len(whole.ids) else len(chat.text)
            ids, offsets = whole.ids[before + 1 : after], whole.offsets[before + 1 : after]
            if has_literal(start, end):
                ids, own = self._tokenizer._locate([chat.text[start:end]], False)[0]
                offsets = [(start + first, start + last) for first, last in own]
            located.ids.extend(ids + whole.ids[after : after + 1])
            located.offsets.extend(offsets + whole.offsets[after : after + 1])
        return located


def _shared_length(one: str, other: str) -> int:
    """Of their common start."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
