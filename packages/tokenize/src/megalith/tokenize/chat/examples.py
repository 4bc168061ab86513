"""Turns a conversation into texts to train on, so that every part of it reaches the model.

One text is usually enough. But some templates drop the reasoning of earlier answers, or print the system message and
the tools only beside the last question. Such an answer gets a text of its own, in which it is the last message.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from megalith.tokenize._common.chats import split_reasoning
from megalith.tokenize.chat.sandbox import Span
from megalith.tokenize.chat.template import shared_length
from megalith.tokenize.chat.tracing import TOOLS, Trace, Tracer
from megalith.tokenize.errors import TokenizerError

_FEW_TURNS = 8

Encode = Callable[[Iterable[str]], Sequence[Sequence[int]]]
Answers = dict[int, Span]
"""Where each answer stands in a text, by its turn."""


class Conversation:
    """Chooses the texts that train one conversation.

    `max_length` is the most tokens that the caller will keep of a text, from either end. `encode` gives the ids of
    texts, to measure that.
    """

    def __init__(self, tracer: Tracer, encode: Encode, max_length: int | None = None) -> None:
        self._encode = encode
        self._tracer, self._max_length = tracer, max_length or math.inf
        self._roles = [message.get("role") for message in tracer.messages]
        self._printed: set[int] = set()

    def texts(self, wanted: Sequence[int]) -> list[tuple[str, Answers]]:
        """Returns texts that have each of the wanted answers once. The last text has the last answer."""
        whole = self._tracer.trace(range(len(self._roles)))
        self._printed.update(whole.places)
        pending = set(wanted)
        found = [(whole.text, self._take_answers(whole, pending))]
        for turn in reversed(wanted):
            if turn in pending:
                found.append(self._own_text(turn, pending))
        self._check_printed(wanted[-1] + 1 if wanted else 0)
        return sorted([one for one in found if one[1]], key=lambda one: max(one[1])) or found

    def prompt(self) -> str:
        """Returns the text that asks for the next answer."""
        trace = self._tracer.trace(range(len(self._roles)), prompts=True)
        self._printed.update(trace.places)
        self._check_printed(len(self._roles))
        return trace.text

    def _take_answers(self, trace: Trace, pending: set[int]) -> Answers:
        """Takes out of `pending` the answers that are printed whole, and after all that they answer."""
        tracer, answers, context_end = self._tracer, {}, 0.0
        for turn in (TOOLS, *trace.turns) if trace.text == trace.marked_text else ():
            if turn == TOOLS or self._roles[turn] != "assistant":
                context_end = max(
                    [context_end, *(trace.places.get(n, math.inf) for n in tracer.numbers[turn])]
                )
            elif turn in pending and (span := tracer.answer_span(trace, turn)) and context_end <= span[0]:
                answers[turn] = span
        pending.difference_update(answers)
        return answers

    def _own_text(self, turn: int, pending: set[int]) -> tuple[str, Answers]:
        """Renders the conversation up to an answer. Earlier answers that are whole there are trained there too."""
        trace = self._trace_to(turn, self._max_length)
        if turn in (answers := self._take_answers(trace, pending)):
            return trace.text, answers
        pending.update(answers)
        pending.remove(turn)
        prompt = self._tracer.trace(trace.turns[:-1], prompts=True)
        self._printed.update(prompt.places)
        span = self._tracer.answer_span(trace, turn)
        if span and trace.text.endswith(written := trace.marked_text[span[0] :]):
            return prompt.text + written, {turn: (len(prompt.text), len(prompt.text) + span[1] - span[0])}
        # Without marks to go by, the answer is what the text has beyond the prompt.
        start = shared_length(prompt.text, trace.text)
        if start < len(prompt.text) - len(self._tracer.template.opening):
            raise TokenizerError(
                f"The chat template writes the messages before message {turn + 1} otherwise once that is added, so "
                "the answer cannot be found."
            )
        return trace.text, {turn: (start, max(start, len(trace.text.rstrip())))}

    def _trace_to(self, turn: int, room: float) -> Trace:
        """Renders the conversation with that answer last, and raises unless all of the answer is printed."""
        turns = self._turns_to(turn, room)
        for verbatim in (False, True):
            trace = self._tracer.trace(turns, verbatim=verbatim)
            if not (missing := self._tracer.missing(trace, turn)):
                self._printed.update(trace.places)
                return trace
        raise self._refusal(missing)

    def _turns_to(self, turn: int, room: float) -> Sequence[int]:
        """Returns the turns up to that one, without middle rounds that lie over `room` tokens from both ends.

        Those would be cut anyway, and rendering them for each answer would take quadratic time.
        """
        rounds, steps = self._rounds, self._steps
        if room == math.inf or turn < _FEW_TURNS:
            return range(turn + 1)
        tokens = self._fewest_tokens
        head_end, tail_start = bisect_left(tokens, room), bisect_left(tokens, tokens[turn] - room) - 1
        head = _first_after(rounds, max(head_end, rounds[0] if rounds else 0), turn + 1)
        question = _last_before(rounds, tail_start)
        turns = [*range(head), question] if question > head else list(range(question + 1))
        # Within a long round, the tool calls far from its question are left out too.
        first = _first_after(steps, max(question, head_end), turn + 1)
        last = _last_before(steps, tail_start)
        if first >= last:
            first = last = question + 1
        return [*turns, *range(question + 1, first), *range(last, turn + 1)]

    @cached_property
    def _fewest_tokens(self) -> list[int]:
        """Returns, for each turn, a lower bound on the tokens before it.

        A text may lose one to a merge at either end.
        """
        texts = (split_reasoning(str(message["content"]))[1] for message in self._tracer.messages)
        return list(accumulate((max(1, len(ids) - 2) for ids in self._encode(texts)), initial=0))

    @cached_property
    def _rounds(self) -> list[int]:
        """Returns the turns at which the user begins to speak."""
        return [
            turn
            for turn, (before, role) in enumerate(pairwise([None, *self._roles]))
            if role == "user" != before
        ]

    @cached_property
    def _steps(self) -> list[int]:
        """Returns the assistant's turns that follow a tool's result."""
        return [
            turn for turn, pair in enumerate(pairwise([None, *self._roles])) if pair == ("tool", "assistant")
        ]

    def _check_printed(self, stop: int) -> None:
        """Raises if a part of the tools, or of the messages before `stop`, is in no text."""
        for turn in range(TOOLS, stop):
            if missing := [number for number in self._tracer.numbers[turn] if number not in self._printed]:
                if turn == TOOLS or self._roles[turn] != "assistant":
                    raise self._refusal(missing)
                # A template that prints this part in the last answer drops it from earlier ones on purpose.
                self._trace_to(turn, 0)

    def _refusal(self, numbers: Iterable[int]) -> TokenizerError:
        """Returns the error that names the first of these marks, which the template did not print."""
        turn, kind, _ = self._tracer.marks[min(numbers)]
        if turn == TOOLS:
            return TokenizerError(
                "The chat template leaves out the list of tools, or a part of it, so the model would not see what a "
                "tool call can ask for."
            )
        return TokenizerError(
            f"The chat template leaves out {'a' if kind == 'tool call' else 'the'} {kind} of message {turn + 1} "
            f"({self._roles[turn]}), or a part of it, so the model would never see that."
        )


def _first_after(turns: Sequence[int], turn: int, default: int) -> int:
    """Returns the first of the turns that is after that one, or `default`."""
    place = bisect_right(turns, turn)
    return turns[place] if place < len(turns) else default


def _last_before(turns: Sequence[int], turn: int) -> int:
    """Returns the last of the turns that is not after that one, or 0."""
    place = bisect_right(turns, turn)
    return turns[place - 1] if place else 0
