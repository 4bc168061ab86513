"""Renders and tokenizes conversations by the tokenizer's chat template."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from megalith.tokenize import (
    Answer,
    Chat,
    EncodedChat,
    RenderedChat,
    Tokenizer,
    TokenizerError,
    with_plain_chat,
)
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.chats.tables import Conversation
from megalith.train.tasks.shared.cutting import without_middle
from megalith.train.tasks.shared.streaming import chunks


class ChatEncoder:
    """Turns conversations into token ids. A tokenizer with no chat template is given a plain one.

    `now` is the time for templates that write the date.
    """

    def __init__(self, tokenizer: Tokenizer, allow_special: bool, now: datetime) -> None:
        self.tokenizer = tokenizer if tokenizer.chat_template else with_plain_chat(tokenizer)
        self.chat = Chat(self.tokenizer, allow_special=allow_special, now=now)

    @property
    def end_id(self) -> int | None:
        """Returns the token that ends a turn, if the template has one."""
        return self.chat.end_id

    def decode(self, ids: Sequence[int]) -> Answer:
        """Returns what a model wrote, without the template's own text, and with its reasoning apart."""
        return self.chat.decode(ids)

    def render(self, conversation: Conversation, max_length: int) -> list[RenderedChat]:
        """Returns the texts that train a conversation, which is one unless the template rewrites earlier turns."""
        messages = [
            message | {"content": without_middle(message["content"], max_length)}
            for message in conversation.messages
        ]
        try:
            return self.chat.examples(messages, tools=conversation.tools, max_length=max_length)
        except TokenizerError as error:
            raise TrainError(
                f"{conversation.where}: {error} Change or remove the row, or give `data.chat_template` a template "
                "that suits it."
            ) from error

    def tokenize(self, examples: Sequence[RenderedChat]) -> Iterator[EncodedChat]:
        """Yields the ids of each text, with the ranges that are trained: each answer and the token that ends it."""
        # One long conversation can make many examples, so even those of a chunk of rows are chunked.
        for chunk in chunks(examples, lambda example: [example.text]):
            yield from map(self._with_end_token, self.chat.encode(chunk))

    def _with_end_token(self, example: EncodedChat) -> EncodedChat:
        """Puts EOS after the last answer if no token ends the template's turns. Otherwise the model would not stop."""
        if not example.answers or self.end_id is not None or self.tokenizer.eos_id is None:
            return example
        *earlier, (start, end) = example.answers
        return EncodedChat([*example.ids[:end], self.tokenizer.eos_id], [*earlier, (start, end + 1)])


def writes_date(tokenizer: Tokenizer) -> bool:
    """Returns whether the tokenizer's chat template puts the current date into a conversation."""
    return "strftime_now" in (tokenizer.chat_template or "")
