"""Tokenizes a table's conversations by the tokenizer's chat template."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime

from megalith.tokenize import (
    REASONING_KEYS,
    Answer,
    Chat,
    EncodedChat,
    RenderedChat,
    Tokenizer,
    TokenizerError,
    with_plain_chat,
)
from megalith.train._common.chats import answer_turns
from megalith.train.errors import TrainError
from megalith.train.tasks.chat.examples import EncodedRow, EncodingOptions
from megalith.train.tasks.chat.messages import Message
from megalith.train.tasks.chat.settings import ChatFormat
from megalith.train.tasks.chat.tables import ChatTable, Conversation
from megalith.train.tasks.shared.cutting import without_middle
from megalith.train.tasks.shared.streaming import chunks


class ChatTemplate:
    """Renders and tokenizes conversations. A tokenizer with no chat template is given a plain one.

    `now` is the time for templates that write the date.
    """

    def __init__(self, tokenizer: Tokenizer, form: ChatFormat, now: datetime) -> None:
        self.tokenizer = tokenizer if tokenizer.chat_template else with_plain_chat(tokenizer)
        self._chat = Chat(self.tokenizer, allow_special=bool(form.allow_special), now=now)
        self._columns = form.columns

    @property
    def end_id(self) -> int | None:
        """Returns the token that ends a turn, if the template has one."""
        return self._chat.end_id

    def decode(self, ids: Sequence[int]) -> Answer:
        """Returns what a model wrote, without the template's own text, and with its reasoning apart."""
        return self._chat.decode(ids)

    def open(self, file: str, options: EncodingOptions) -> tuple[list[str], Iterator[EncodedRow]]:
        """Returns the names of the columns that are read, and the rows, which are tokenized as they are asked for."""
        table = ChatTable(file, self._columns, is_training=options.is_training)
        return list(table.names.values()), self._rows(table, options)

    def _rows(self, table: ChatTable, options: EncodingOptions) -> Iterator[EncodedRow]:
        rows = ((row, self._render(row, options.max_length)) for row in table.conversations())
        for chunk in chunks(rows, lambda row: (example.text for example in row[1])):
            encoded = self._tokenize([example for _, examples in chunk for example in examples])
            for conversation, examples in chunk:
                yield self._row(
                    conversation, list(itertools.islice(encoded, len(examples))), options.generates
                )

    def _render(self, conversation: Conversation, max_length: int) -> list[RenderedChat]:
        messages = [
            message | {"content": without_middle(message["content"], max_length)}
            for message in conversation.messages
        ]
        try:
            return self._chat.examples(messages, tools=conversation.tools, max_length=max_length)
        except TokenizerError as error:
            raise TrainError(
                f"{conversation.where}: {error} Change or remove the row, or give `data.chat_template` a template "
                "that suits it."
            ) from error

    def _tokenize(self, examples: Sequence[RenderedChat]) -> Iterator[EncodedChat]:
        # One long conversation can make many examples, so even those of a chunk of rows are chunked.
        for chunk in chunks(examples, lambda example: [example.text]):
            yield from map(self._with_end_token, self._chat.encode(chunk))

    def _with_end_token(self, example: EncodedChat) -> EncodedChat:
        """Puts EOS after the last answer if no token ends the template's turns. Otherwise the model would not stop."""
        if not example.answers or self.end_id is not None or self.tokenizer.eos_id is None:
            return example
        *earlier, (start, end) = example.answers
        return EncodedChat([*example.ids[:end], self.tokenizer.eos_id], [*earlier, (start, end + 1)])

    def _row(self, conversation: Conversation, examples: list[EncodedChat], generates: bool) -> EncodedRow:
        where, messages, tools = conversation
        turns = answer_turns(messages)
        last_answer, prompt = messages[turns[-1]], None
        if generates:
            with suppress(TokenizerError):  # Some templates cannot ask for an answer at this point of a chat.
                prompt = self._chat.prompt(messages[: turns[-1]], tools=tools)
        return EncodedRow(
            where,
            examples,
            texts=[message["content"] for message in messages],
            answers=[text for turn in turns for text in _texts_to_write(messages[turn])],
            reference=None if "tool_calls" in last_answer else last_answer["content"],
            prompt=prompt,
        )


def writes_date(tokenizer: Tokenizer) -> bool:
    """Returns whether the tokenizer's chat template puts the current date into a conversation."""
    return "strftime_now" in (tokenizer.chat_template or "")


def _texts_to_write(answer: Message) -> Iterator[str]:
    """Yields an answer's content, its reasoning, and its tool calls as JSON."""
    yield from filter(None, map(answer.get, ("content", *REASONING_KEYS)))
    for call in answer.get("tool_calls", ()):
        yield json.dumps(call.get("function", call), ensure_ascii=False)
