"""Tokenizes a table's conversations by the tokenizer's chat template."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from megalith.tokenize import (
    REASONING_KEYS,
    EncodedChat,
    Tokenizer,
    TokenizerError,
)
from megalith.train._common.chats import answer_turns
from megalith.train.tasks.chat.examples import EncodedRow, EncodingOptions
from megalith.train.tasks.chat.settings import ChatFormat
from megalith.train.tasks.shared.chats.encoder import ChatEncoder
from megalith.train.tasks.shared.chats.messages import Message
from megalith.train.tasks.shared.chats.tables import ChatTable, Conversation
from megalith.train.tasks.shared.streaming import chunks


class ChatTemplate(ChatEncoder):
    """Reads a table's conversations as examples. `now` is the time for templates that write the date."""

    def __init__(self, tokenizer: Tokenizer, form: ChatFormat, now: datetime) -> None:
        super().__init__(tokenizer, bool(form.allow_special), now)
        self._columns = form.columns

    def open(self, file: str, options: EncodingOptions) -> tuple[list[str], Iterator[EncodedRow]]:
        """Returns the names of the columns that are read, and the rows, which are tokenized as they are asked for."""
        table = ChatTable(file, self._columns, is_training=options.is_training)
        return list(table.names.values()), self._rows(table, options)

    def _rows(self, table: ChatTable, options: EncodingOptions) -> Iterator[EncodedRow]:
        """Renders and tokenizes the table's conversations a chunk at a time, and yields a row for each."""
        rows = ((row, self.render(row, options.max_length)) for row in table.conversations())
        for chunk in chunks(rows, lambda row: (example.text for example in row[1])):
            encoded = self.tokenize([example for _, examples in chunk for example in examples])
            for conversation, examples in chunk:
                yield self._row(
                    conversation, list(itertools.islice(encoded, len(examples))), options.generates
                )

    def _row(self, conversation: Conversation, examples: list[EncodedChat], generates: bool) -> EncodedRow:
        """Returns a conversation's row: its examples, its texts, and the prompt and reference of its last answer."""
        where, messages, tools = conversation
        turns = answer_turns(messages)
        last_answer, prompt = messages[turns[-1]], None
        if generates:
            with suppress(TokenizerError):  # Some templates cannot ask for an answer at this point of a chat.
                prompt = self.chat.prompt(messages[: turns[-1]], tools=tools)
        return EncodedRow(
            where,
            examples,
            texts=[message["content"] for message in messages],
            answers=[text for turn in turns for text in _texts_to_write(messages[turn])],
            reference=None if "tool_calls" in last_answer else last_answer["content"],
            prompt=prompt,
        )


def _texts_to_write(answer: Message) -> Iterator[str]:
    """Yields an answer's content, its reasoning, and its tool calls as JSON."""
    yield from filter(None, map(answer.get, ("content", *REASONING_KEYS)))
    for call in answer.get("tool_calls", ()):
        yield json.dumps(call.get("function", call), ensure_ascii=False)
