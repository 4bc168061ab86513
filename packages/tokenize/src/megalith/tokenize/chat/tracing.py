"""Finds out where a template prints each part of a conversation, and which parts it leaves out.

The conversation is rendered twice: as it is, and with a numbered mark in each part. The marks that come out show
what was printed and where, for any template, in time that grows only with the text.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from megalith.tokenize.base import literal_splitter
from megalith.tokenize.chat.messages import REASONING, Message, Tools, map_texts, with_short_call_ids
from megalith.tokenize.chat.sandbox import INVISIBLE, Span
from megalith.tokenize.chat.template import Template, shared_length

TOOLS = -1
"""The turn of the list of tools, which comes before all messages."""

# A template's tojson may escape the two noncharacters.
_MARK = re.compile(r"(?:\ufdd3|\\ufdd3)([0-9]{1,9})(?:\ufdd4|\\ufdd4)")

Kind = Literal["text", "reasoning", "speaker's name", "tool call", "list of tools"]


class Mark(NamedTuple):
    """Describes one numbered mark: its turn, and the part of the message in which it stands."""

    turn: int
    kind: Kind
    outside: str = ""
    """For the first and last mark of a text, the white space and markers that stand beyond it."""


class Trace(NamedTuple):
    """Holds one rendering of some turns, and where their marks were printed."""

    turns: Sequence[int]
    text: str
    tagged: list[Span]
    """The parts of `text` inside {% generation %} tags."""
    marked_text: str
    """The marked rendering without its marks. It is `text`, unless the marks changed what the template did."""
    places: dict[int, int]
    """Where each mark that was printed stands in `marked_text`, by its number."""
    order: list[int]
    """The values of `places`, in rising order."""


class Tracer:
    """Renders one conversation, whose messages are in the standard form, with and without marks."""

    def __init__(self, template: Template, messages: Sequence[Message], tools: Tools) -> None:
        if any("tool_calls" in message for message in messages) and template.calls.needs_short_ids:
            messages = with_short_call_ids(messages)
        self.template, self.messages = template, messages
        speakers = {
            (message.get("role"), str(message["name"])) for message in messages if message.get("name")
        }
        # A name matters only where it tells the speakers of one role apart.
        self._names_matter = sum(role == "user" for role, _ in speakers) > 1
        self.marks: list[Mark] = []
        self.numbers: dict[int, range] = {}
        """The numbers of each turn's marks."""
        self._splitter = literal_splitter(template.markers)
        self._tools = tools, tools and [self._marked_tool(tool) for tool in tools]
        self.numbers[TOOLS] = range(len(self.marks))
        self._adapted = [
            (template.adapt(message), template.adapt(self._marked(turn, message)))
            for turn, message in enumerate(messages)
        ]

    def trace(self, turns: Sequence[int], *, prompts: bool = False, verbatim: bool = False) -> Trace:
        """Renders these turns, and finds their marks. With `prompts`, the text ends by asking for an answer.

        With `verbatim`, the template cannot see the markers in the last message, and so cannot cut it there.
        """
        renderings = []
        for side in (0, 1):
            messages = [self._adapted[turn][side] for turn in turns]
            if verbatim and isinstance(content := messages[-1]["content"], str):
                hidden = self._splitter.sub(lambda found: found[0][0] + INVISIBLE + found[0][1:], content)
                messages[-1] = messages[-1] | {"content": hidden}
            renderings.append(self.template.render(messages, self._tools[side], prompts))
        (text, tagged), (marked, _) = renderings
        pieces, places, end = _MARK.split(marked), dict[int, int](), 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            end += len(piece)
            places.setdefault(int(number), end)
        return Trace(turns, text, tagged, "".join(pieces[::2]), places, list(places.values()))

    def missing(self, trace: Trace, turn: int) -> list[int]:
        """Returns the numbers of the turn's marks that were not printed."""
        return [number for number in self.numbers[turn] if number not in trace.places]

    def answer_span(self, trace: Trace, turn: int) -> Span | None:
        """Returns what the model writes of an answer, in `marked_text`; None if a part or an end is not found."""
        numbers = self.numbers[turn]
        if not numbers or self.missing(trace, turn):
            return None
        first, last = (self.marks[pick(numbers, key=lambda n: (trace.places[n], n))] for pick in (min, max))
        low, high = (pick(trace.places[number] for number in numbers) for pick in (min, max))
        before, after = bisect_left(trace.order, low), bisect_left(trace.order, high + 1)
        floor = trace.order[before - 1] if before else 0
        ceiling = trace.order[after] if after < len(trace.order) else len(trace.marked_text)
        if trace.tagged and trace.text == trace.marked_text:
            tagged = trace.tagged[bisect_left(trace.tagged, (floor,)) : bisect_left(trace.tagged, (ceiling,))]
            tagged = [(start, end) for start, end in tagged if end > low and end <= ceiling]
            if tagged and tagged[0][0] <= low and high <= tagged[-1][1]:
                return tagged[0][0], tagged[-1][1]
        start = self._start(trace.marked_text[floor:low], first)
        end = self._end(trace.marked_text[high:ceiling], last)
        return None if start is None or end is None else (floor + start, high + end)

    def _start(self, gap: str, first: Mark) -> int | None:
        """Returns where the answer starts in the text that leads up to its first mark."""
        template = self.template
        for opening in template.answer_openings:
            if (place := gap.rfind(opening)) >= 0:
                return place + len(opening)
        if first.kind == "text":
            lead = first.outside if template.keeps_spaces else first.outside.lstrip()
            return len(gap) - shared_length(gap[::-1], lead[::-1])
        opening = template.calls.opening if first.kind == "tool call" else ""
        return gap.rfind(opening) if opening and opening in gap else None

    def _end(self, gap: str, last: Mark) -> int | None:
        """Returns where the answer ends in the text that follows its last mark."""
        if last.kind == "text":
            return shared_length(gap, last.outside if self.template.keeps_spaces else last.outside.rstrip())
        closing = self.template.calls.closing if last.kind == "tool call" else ""
        return gap.find(closing) + len(closing) if closing and closing in gap else None

    def _marked(self, turn: int, message: Message) -> Message:
        """Returns a copy of the message with marks in its text, reasoning, speaker's name and tool calls."""
        first, marked = len(self.marks), dict(message)
        for key, kind in ((REASONING, "reasoning"), ("content", "text")):
            if isinstance(message.get(key), str):
                marked[key] = self._marked_text(turn, kind, message[key])  # type: ignore[arg-type]
        if self._names_matter and message.get("role") == "user" and message.get("name"):
            marked["name"] = self._marked_word(turn, "speaker's name", str(message["name"]))
        if "tool_calls" in message:
            mark = partial(self._marked_word, turn, "tool call")
            marked["tool_calls"] = [
                call | {"function": {key: map_texts(mark, value) for key, value in call["function"].items()}}
                for call in message["tool_calls"]
            ]
        self.numbers[turn] = range(first, len(self.marks))
        return marked

    def _marked_text(self, turn: int, kind: Kind, text: str) -> str:
        """Marks both ends of each stretch between the template's markers, inside any white space."""
        pieces = self._splitter.split(text)
        filled = [place for place in range(0, len(pieces), 2) if pieces[place].strip()]
        if not filled:
            pieces, filled = [text], [0] * bool(text.strip())
        marked = list(pieces)
        for place in filled:
            lead, core, tail = pieces[place].partition(pieces[place].strip())
            before = "".join([*pieces[:place], lead]) if place == filled[0] else ""
            after = "".join([tail, *pieces[place + 1 :]]) if place == filled[-1] else ""
            marked[place] = (
                lead + self._mark(turn, kind, before) + core + self._mark(turn, kind, after) + tail
            )
        return "".join(marked)

    def _marked_tool(self, tool: Mapping[str, Any]) -> Any:
        """Marks the function's name, its description and its parameters' names. Templates branch on the rest."""
        mark = partial(self._marked_word, TOOLS, "list of tools")
        if not isinstance(function := tool.get("function"), Mapping):
            return {key: map_texts(mark, value) if key == "type" else value for key, value in tool.items()}
        marked = {
            **function,
            **{key: map_texts(mark, function[key]) for key in ("name", "description") if key in function},
        }
        schema = function.get("parameters")
        if isinstance(schema, Mapping) and isinstance(properties := schema.get("properties"), Mapping):
            names = {name: mark(str(name)) for name in properties}
            marked["parameters"] = {**schema, "properties": {names[name]: properties[name] for name in names}}
            if isinstance(required := schema.get("required"), Iterable):
                marked["parameters"]["required"] = [names.get(str(name), name) for name in required]
        return {**tool, "function": marked}

    def _marked_word(self, turn: int, kind: Kind, text: str) -> str:
        """Marks only the end, so that keys keep their order in a template that sorts them."""
        kept = text.rstrip()
        return kept + self._mark(turn, kind) + text[len(kept) :] if kept else text

    def _mark(self, turn: int, kind: Kind, outside: str = "") -> str:
        """Registers a new mark, and returns its text."""
        self.marks.append(Mark(turn, kind, outside))
        return f"\ufdd3{len(self.marks) - 1}\ufdd4"
