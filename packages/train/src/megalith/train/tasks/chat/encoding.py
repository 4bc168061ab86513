"""Turns a file's rows into examples, by the tokenizer's chat template or by a prompt template."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from megalith.indexed_data import Records, RecordWriter
from megalith.tokenize import (
    REASONING_KEYS,
    Answer,
    Chat,
    EncodedChat,
    RenderedChat,
    Tokenizer,
    TokenizerError,
    split_reasoning,
    with_plain_chat,
)
from megalith.train._common.chats import answer_turns
from megalith.train.errors import TrainError
from megalith.train.tasks.chat.examples import EncodedRow, Example, Examples, both_ends
from megalith.train.tasks.chat.prompt_template import PromptTemplate
from megalith.train.tasks.chat.settings import ChatFormat
from megalith.train.tasks.chat.tables import ChatTable, Conversation, columns_like_training
from megalith.train.tasks.shared.streaming import Reservoir, cached, chunks, within_reach
from megalith.train.tasks.shared.targets import refuse_lossy, refuse_markers

_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 1024, 1 << 22


class Question(NamedTuple):
    """A row's last answer, for decoding and scoring."""

    example: int
    """The number of the example that trains it."""
    prompt: list[int]
    reference: str
    length: int
    """The tokens of the file's own answer, with its reasoning."""


class ChatSet:
    """The examples of one file."""

    def __init__(self, file: str, records: Records) -> None:
        facts = records.facts
        self.file, self.examples = file, Examples(records)
        self.columns: list[str] = facts["columns"]
        self.digest: str = facts["digest"]
        self.rows: int = facts["rows"]
        self.cut_rows: int = facts["cut_rows"]
        self.tokens: int = facts["tokens"]
        self.trained_tokens: int = facts["trained_tokens"]
        self.questions = [Question(*question) for question in facts["questions"]]

    def answer_length(self, max_length: int) -> int:
        """Returns the default limit on a decoded answer. None of the file's own answers is longer."""
        return max([max_length, *(question.length for question in self.questions)])


class Checks(NamedTuple):
    """What a run refuses in the first rows of a file."""

    markers: bool
    lossy_answers: bool


class ChatReader:
    """A tokenizer with no chat template gets the plain one, unless the format has a prompt template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        form: ChatFormat,
        now: datetime | None = None,
        cache_dir: str | None = None,
    ) -> None:
        self._form, self._cache_dir, now = form, cache_dir, now or datetime.now()
        self.chat: Chat | None = None
        if form.prompt_template is None:
            tokenizer = tokenizer if tokenizer.chat_template else with_plain_chat(tokenizer)
            self.chat = Chat(tokenizer, allow_special=bool(form.allow_special), now=now)
        else:
            self._template = PromptTemplate(tokenizer, form)
        self.tokenizer = tokenizer
        self._date = now.date() if "strftime_now" in (tokenizer.chat_template or "") else None

    @classmethod
    def like_training(
        cls, tokenizer: Tokenizer, identity: Mapping[str, str | None], file: str, columns: Mapping[str, str]
    ) -> "ChatReader":
        """Returns the reader of a file for a model with that `Task.identity`. `columns` are those of --column."""
        form = ChatFormat.of(identity)
        if form.prompt_template is not None and not columns.keys() - {"ignore"}:
            return cls(tokenizer, form)
        kept = {"cut", "allow_special", "answers_only"}
        chosen = columns_like_training(file, form.columns, columns)
        return cls(tokenizer, ChatFormat(columns=chosen, **form.model_dump(include=kept)))

    @property
    def end_id(self) -> int | None:
        """The token that ends a turn, where the template has one."""
        return self.chat.end_id if self.chat else None

    def decode(self, ids: Sequence[int]) -> Answer:
        """Returns what a model wrote, without the template's scaffolding and with its reasoning apart."""
        if self.chat:
            return self.chat.decode(ids)
        reasoning, text = split_reasoning(self.tokenizer.decode(ids))
        return Answer(text, reasoning)

    def answer_text(self, ids: Sequence[int]) -> str:
        return self.decode(ids).text

    def read(
        self,
        file: str,
        max_length: int,
        *,
        decodes: bool = False,
        max_new_tokens: int | None = None,
        checks: Checks | None = None,
    ) -> ChatSet:
        """Returns the file's examples, and with `decodes` its questions too. Only a run has `checks`.

        Each prompt leaves room for `max_new_tokens`, or by default for the file's own answer.
        """
        reserved = (max_new_tokens or 0) * decodes

        def build(writer: RecordWriter) -> dict[str, Any]:
            if self.chat:
                table = ChatTable(file, self._form.columns, is_training=checks is not None)
                columns, rows = (
                    list(table.names.values()),
                    self._encode(table, self.chat, max_length, decodes),
                )
            else:
                columns, rows = self._template.columns, self._template.rows(file, max_length, reserved)
            sample, size = list[EncodedRow](), 0
            while len(sample) < _SAMPLE_ROWS and size < _SAMPLE_CHARACTERS and (row := next(rows, None)):
                sample.append(row)
                size += sum(map(len, row.texts))
            if not sample:
                raise TrainError(f"{file} has no rows. Give a file with examples.")
            if checks:
                self._check(file, sample, checks)
            answers = Reservoir[str](_SAMPLE_ROWS)
            rows = answers.watch(itertools.chain(sample, rows), lambda row: row.answers)
            facts = self._write(rows, writer, max_length, decodes, reserved)
            if checks and checks.lossy_answers and facts["rows"] > len(sample):
                self._check_answers(file, answers.items)
            return facts | {"columns": columns}

        settings = (
            self._form.model_dump(include=set(ChatFormat.model_fields)),
            max_length,
            decodes,
            reserved,
            checks,
        )
        records = cached(build, [file], self._cache_dir, self.tokenizer, "chat", self._date, *settings)
        return ChatSet(file, records)

    def _check(self, file: str, sample: Sequence[EncodedRow], checks: Checks) -> None:
        if checks.markers:
            texts = [text for row in sample for text in row.texts]
            refuse_markers(
                self.tokenizer, texts, file, "The template adds its own, so they can usually be removed. "
            )
        if checks.lossy_answers:
            self._check_answers(file, [text for row in sample for text in row.answers])

    def _check_answers(self, file: str, answers: Sequence[str]) -> None:
        starts = [text[: _SAMPLE_CHARACTERS // _SAMPLE_ROWS].strip() for text in answers]
        refuse_lossy(self.tokenizer, starts, file, "answers", bool(self._form.allow_special))

    def _write(
        self, rows: Iterator[EncodedRow], writer: RecordWriter, max_length: int, decodes: bool, reserved: int
    ) -> dict[str, Any]:
        """Writes the rows' examples, and returns the facts of a `ChatSet`."""
        form, digest, questions = self._form, hashlib.sha256(), []
        counts = Counter(rows=0, cut_rows=0, tokens=0, trained_tokens=0)
        for row in rows:
            is_cut = row.is_cut
            for ids, answers in row.examples:
                example = Example.of(ids, answers if form.answers_only else [(0, end) for _, end in answers])
                if not len(example.ids):
                    raise TrainError(
                        f"{row.where}: no token of an answer is left to learn. Mend or remove the row."
                    )
                is_cut |= len(example.ids) > max_length
                example = example.fitted(max_length, form.cut)
                digest.update(example.ids.tobytes() + example.is_trained.tobytes())
                writer.add(example.as_record())
                counts["tokens"] += len(example.ids)
                counts["trained_tokens"] += int(np.count_nonzero(example.is_trained[1:]))
            if decodes:
                ids, (*_, (start, end)) = row.examples[-1]
                # The template's prompt may go on beyond a past answer's header, as where it opens the reasoning.
                goes_on = row.prompt and self.tokenizer.decode(row.prompt[start:], skip_special=False).strip()
                prompt = np.array(row.prompt if goes_on else ids[: max(1, start)])
                room = max_length - (reserved or min(end - start, max_length // 2))
                is_cut |= len(prompt) > room
                # A tool call has no text of its own, so it is compared as the template writes it.
                reference = (
                    self.answer_text(ids[start:end])
                    if row.reference is None
                    else split_reasoning(row.reference)[1]
                )
                questions.append(
                    Question(
                        writer.count - 1,
                        prompt[both_ends(len(prompt), room)].tolist(),
                        reference,
                        end - start,
                    )
                )
            counts["rows"] += 1
            counts["cut_rows"] += is_cut
        return {**counts, "digest": digest.hexdigest()[:32], "questions": questions}

    def _encode(self, table: ChatTable, chat: Chat, max_length: int, decodes: bool) -> Iterator[EncodedRow]:
        rendered = ((one, _rendered(chat, one, max_length)) for one in table.conversations())
        for chunk in chunks(rendered, lambda row: (one.text for one in row[1])):
            texts = (text for _, own in chunk for text in own)
            encoded = (
                self._ended(one)
                for some in chunks(texts, lambda one: [one.text])
                for one in chat.encode(some)
            )
            for (where, messages, tools), own in chunk:
                turns = answer_turns(messages)
                answers = [messages[turn] for turn in turns]
                yield EncodedRow(
                    where,
                    list(itertools.islice(encoded, len(own))),
                    [message["content"] for message in messages],
                    [text for answer in answers for text in _written(answer)],
                    None if "tool_calls" in answers[-1] else answers[-1]["content"],
                    prompt=_prompt(chat, messages[: turns[-1]], tools) if decodes else None,
                )

    def _ended(self, example: EncodedChat) -> EncodedChat:
        """Where no token ends the template's turns, EOS follows the last answer. Otherwise the model would not stop."""
        if not example.answers or self.end_id is not None or self.tokenizer.eos_id is None:
            return example
        start, end = example.answers[-1]
        return EncodedChat(
            [*example.ids[:end], self.tokenizer.eos_id], [*example.answers[:-1], (start, end + 1)]
        )


def _prompt(chat: Chat, messages: Sequence[Mapping[str, Any]], tools: list[Any] | None) -> list[int] | None:
    """Returns the ids that `predict` would answer, or None if the template gives it no such prompt."""
    with suppress(TokenizerError):
        return chat.prompt(messages, tools=tools)
    return None


def _written(answer: Mapping[str, Any]) -> Iterator[str]:
    """Yields the texts that the model learns to write for an answer."""
    yield from filter(None, map(answer.get, ("content", *REASONING_KEYS)))
    yield from (
        json.dumps(call.get("function", call), ensure_ascii=False) for call in answer.get("tool_calls", ())
    )


def _rendered(chat: Chat, conversation: Conversation, max_length: int) -> list[RenderedChat]:
    where, messages, tools = conversation
    messages = [one | {"content": within_reach(one["content"], max_length)} for one in messages]
    try:
        return chat.examples(messages, tools=tools, max_length=max_length)
    except TokenizerError as error:
        raise TrainError(
            f"{where}: {error} Change or remove the row, or give `data.chat_template` a template that suits it."
        ) from error
