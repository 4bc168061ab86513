"""Encodes conversations as token ids, and finds which of those are the assistant's answers."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from megalith.tokenize._common.chats import END_THINK, THINK, answer_turns, split_reasoning
from megalith.tokenize.base import Tokenizer, literal_splitter
from megalith.tokenize.chat.examples import Conversation
from megalith.tokenize.chat.messages import (
    Messages,
    Tools,
    map_texts,
    standard_message,
    standard_tool,
)
from megalith.tokenize.chat.sandbox import Span
from megalith.tokenize.chat.template import MARKER, Template
from megalith.tokenize.chat.tracing import Tracer
from megalith.tokenize.encoding.padding import Located
from megalith.tokenize.errors import TokenizerError

_PRIVATE_PLANE = 0xF0000
_SHORT_CHAT = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "a"}]
_START, _END = itemgetter(0), itemgetter(1)

_PLAIN_TEMPLATE = """\
{%- if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}
{%- for message in messages %}
{{- message.role | capitalize }}:{{ ' ' }}
{%- if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
{{- (message.content or '') | trim }}
{%- if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}
{%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""


class RenderedChat(NamedTuple):
    """Holds a conversation as the text that its template prints."""

    text: str
    answers: list[Span]
    """Where each answer starts and ends, in characters."""
    literals: list[int]
    """The offsets at which a message itself spells a special token, which is then encoded as ordinary text."""


class EncodedChat(NamedTuple):
    """Holds a conversation as token ids."""

    ids: list[int]
    answers: list[Span]
    """Where each answer starts and ends among the ids, with the token that ends its turn."""


class Answer(NamedTuple):
    """Holds what a model wrote, without the template's own text."""

    text: str
    reasoning: str


def with_plain_chat(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with a plain chat template, for a model that has none.

    Its lines start with "User: " and "Assistant: ", and EOS follows each answer.
    """
    if tokenizer.eos_id is None:
        raise TokenizerError(
            "The tokenizer has no chat template, and no end-of-sequence token to end an answer."
        )
    has_bos = tokenizer.bos_id is not None and tokenizer.template([])[:1] == [tokenizer.bos_id]
    return tokenizer.with_chat_template("{{- bos_token }}" * has_bos + _PLAIN_TEMPLATE)


class Chat:
    """Applies a tokenizer's chat template. A message is a dict with a `role` and a `content`, as in transformers.

    An answer may also have `tool_calls` and `reasoning_content`, which are given to the template in the form that it
    reads. Every method but `text` raises if the template leaves a part of the conversation out.

    The spelling of a special token inside a message is ordinary text, unless `allow_special`. `now` is the time
    that a template gets from `strftime_now`.
    """

    def __init__(
        self, tokenizer: Tokenizer, *, allow_special: bool = False, now: datetime | None = None
    ) -> None:
        if tokenizer.chat_template is None:
            raise TokenizerError("The tokenizer has no chat template.")
        self._tokenizer = tokenizer
        variables = {f"{role}_token": token for role, token in tokenizer._roles.items() if token}
        sources, now = tokenizer._chat_templates, now or datetime.now()
        self._template = self._tool_template = Template(sources["default"], variables, now)
        if "tool_use" in sources:
            self._tool_template = Template(sources["tool_use"], variables, now)
        self._special_ids = {tokenizer.token_to_id(token) for token in tokenizer._specials()}
        self._special_ids -= {tokenizer.unk_id} - {tokenizer.eos_id}  # UNK stands for ordinary text.
        # Special tokens in messages are hidden from the template by stand-ins of equal length, to keep offsets valid.
        spellings = [] if allow_special else tokenizer.special_spellings
        self._hidden = {one: chr(_PRIVATE_PLANE + ord(one[0])) + one[1:] for one in spellings}
        self._shown = {hidden: spelling for spelling, hidden in self._hidden.items()}
        self._any_spelling, self._any_hidden = map(literal_splitter, (self._hidden, self._shown))

    def text(self, messages: Messages, *, add_generation_prompt: bool = False, tools: Tools = None) -> str:
        """Returns what transformers' `apply_chat_template` gives with `tokenize=False`."""
        plain = [{key: value for key, value in one.items() if value is not None} for one in messages]
        return (self._tool_template if tools else self._template).render(plain, tools, add_generation_prompt)[
            0
        ]

    def prompt(self, messages: Messages | str, *, tools: Tools = None) -> list[int]:
        """Returns the ids after which a model writes its next answer. A lone string is a user's message."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.encode([self._show(self._conversation(messages, tools).prompt(), [])])[0].ids

    def examples(
        self, messages: Messages, *, tools: Tools = None, max_length: int | None = None
    ) -> list[RenderedChat]:
        """Returns the texts that train a conversation, for `encode`. Each answer is in one of them.

        That is one text, unless the template prints something only for the last answer, such as its reasoning. An
        assistant's message with a `weight` of 0 counts as no answer. With `max_length`, a text may lack messages
        that lie over so many tokens from both of its ends.
        """
        texts = self._conversation(messages, tools, max_length).texts(answer_turns(messages))
        return [self._show(text, list(answers.values())) for text, answers in texts]

    def render(self, messages: Messages, *, tools: Tools = None) -> RenderedChat:
        """Returns the one text of `examples`, and raises if the conversation needs several."""
        first, *others = self.examples(messages, tools=tools)
        if others:
            raise TokenizerError(
                "The chat template leaves a part of an earlier turn out of the whole conversation. Call `examples`, "
                "which gives such a turn a text of its own."
            )
        return first

    def encode(self, chats: Iterable[RenderedChat]) -> list[EncodedChat]:
        """Tokenizes the texts. Many at once are faster."""
        chats, encoded = list(chats), []
        for chat, whole in zip(chats, self._tokenizer._locate([c.text for c in chats], True), strict=True):
            located = self._with_literals(chat, whole) if chat.literals else whole
            spans = [
                (bisect_right(located.offsets, start, key=_END), self._turn_end(chat.text, located, end))
                for start, end in chat.answers
            ]
            encoded.append(EncodedChat(located.ids, [(start, end) for start, end in spans if start < end]))
        return encoded

    def decode(self, ids: Sequence[int]) -> Answer:
        """Splits the ids that a model wrote after a prompt into its answer and its reasoning."""
        header, separator, lead, closing = self._text_around_answer
        # A template's {% generation %} tags may leave the answer's header for the model to write.
        text = self._tokenizer.decode(ids, skip_special=False).strip().removeprefix(header)
        if separator and separator != END_THINK and separator in text:
            reasoning, _, text = text.rpartition(separator)
        else:
            reasoning, text = split_reasoning(text)
        text = text.strip().removeprefix(lead)
        specials = literal_splitter(
            [str(self._tokenizer.id_to_token(i)) for i in set(ids) if i in self._special_ids]
        )
        text, reasoning = (specials.sub("", one).strip() for one in (text, reasoning))
        return Answer(text.removesuffix(closing).strip(), reasoning)

    @cached_property
    def end_id(self) -> int | None:
        """Returns the special token that ends an answer's turn, at which decoding should stop."""
        return next((i for i in reversed(self._short_answer) if i in self._special_ids), None)

    @cached_property
    def missing_markers(self) -> list[str]:
        """Returns the template's markers, such as <|im_start|>, that are not tokens of the tokenizer."""
        markers = dict.fromkeys(MARKER.findall(self._template.sample))
        encoded = self._tokenizer.encode_batch(markers, allow_special=True)
        return [
            marker
            for marker, ids in zip(markers, encoded, strict=True)
            if marker not in (THINK, END_THINK) and self._tokenizer.token_to_id(marker) not in ids
        ]

    @cached_property
    def markers_in_answers(self) -> list[str]:
        """Returns those of `missing_markers` that a model would learn to write out as text in every answer."""
        chat = self.render(_SHORT_CHAT)
        start, end = chat.answers[-1]
        written = chat.text[start:end] + self._template.closing
        return [marker for marker in self.missing_markers if marker in written]

    @cached_property
    def _short_answer(self) -> list[int]:
        """Returns the ids of a one-letter answer, with the tokens that end its turn."""
        ids, answers = self.encode([self.render(_SHORT_CHAT)])[0]
        return ids[slice(*answers[-1])] if answers else []

    @cached_property
    def _text_around_answer(self) -> list[str]:
        """Returns the template's answer header, and its text after the reasoning, before the content and after it.

        They are spelt as decoding spells them, the last without its special tokens.
        """
        template, tokenizer = self._template, self._tokenizer
        header, lead = "".join(template.answer_openings[-1:]), split_reasoning(template.before_content)[1]
        texts = header, template.after_reasoning, lead, template.closing
        *others, closing = tokenizer.encode_batch(texts, allow_special=True)
        spelt = [tokenizer.decode(ids, skip_special=False) for ids in others] + [tokenizer.decode(closing)]
        return [text.strip() for text in spelt]

    def _conversation(self, messages: Messages, tools: Tools, max_length: int | None = None) -> Conversation:
        """Puts the messages and tools in the standard form, and binds them to the template that suits them."""
        standard = [standard_message(message) for message in messages]
        described = [standard_tool(tool) for tool in tools] if tools else None
        template = self._tool_template if tools else self._template
        tracer = Tracer(template, *map_texts(self._hide, (standard, described)))
        return Conversation(tracer, self._tokenizer.encode_batch, max_length)

    def _turn_end(self, text: str, located: Located, end: int) -> int:
        """Returns the index of the first token after the turn whose answer ends before the character `end`."""
        ids, offsets = located
        stop, closing = bisect_left(offsets, end, key=_START), self._template.closing

        def nearest_mark(places: range) -> int | None:
            """Returns the first of these places that has a special token, if only white space comes before it."""
            for place in places:
                if ids[place] in self._special_ids:
                    return place
                if text[slice(*offsets[place])].strip():
                    break
            return None

        # A special token at its end may be the turn's own, or else part of the answer, as after a tool call.
        is_closed = nearest_mark(range(stop - 1, -1, -1)) is not None
        if (mark := nearest_mark(range(stop, len(ids)))) is not None:
            is_closing = closing.lstrip().startswith(text[slice(*offsets[mark])].strip())
            return mark + 1 if is_closing or not is_closed else stop
        if text.startswith(closing, end):
            return bisect_left(offsets, end + len(closing), key=_START)
        return stop

    def _hide(self, text: str) -> str:
        """Replaces the special tokens that a message spells with their stand-ins."""
        return self._any_spelling.sub(lambda found: self._hidden[found[0]], text)

    def _show(self, text: str, answers: list[Span]) -> RenderedChat:
        """Undoes `_hide` in a rendered text, and records where the stand-ins were."""
        literals = [found.start() for found in self._any_hidden.finditer(text)]
        shown = self._any_hidden.sub(lambda found: self._shown[found[0]], text) if literals else text
        return RenderedChat(shown, answers, literals)

    def _with_literals(self, chat: RenderedChat, whole: Located) -> Located:
        """Encodes the text between the template's special tokens again, as plain text, where a message spells one."""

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
