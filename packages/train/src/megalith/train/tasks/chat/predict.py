"""Answers chats with a GPT, or completes the prompts of a model that was tuned on a prompt template."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from megalith.indexed_data import Column, DataError, column_names, read_lines, table_format
from megalith.tokenize import Answer, Chat, TokenizerError
from megalith.train._common.usual_columns import MESSAGES
from megalith.train.errors import TrainError
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.chat.settings import ChatFormat, is_chat_tuned, max_chat_length
from megalith.train.tasks.shared.chats.columns import columns_like_training
from megalith.train.tasks.shared.chats.messages import Message
from megalith.train.tasks.shared.chats.tables import ChatTable, Conversation, add_system_message
from megalith.train.tasks.shared.columns import find_column
from megalith.train.tasks.shared.generation_job import GenerationJob
from megalith.train.tasks.shared.text_inputs import INPUT_COLUMNS


class PromptCompletion(GenerationJob):
    """Continues a plain prompt with a tuned model, which should end its answer within its training's length."""

    @classmethod
    def offer(cls, model: OpenedModel, options: Mapping[str, Any]) -> Offer | None:
        """Offers to serve a GPT that comes from a chat run."""
        if not (model.is_causal_lm and is_chat_tuned(model.identity)):
            return None
        return Offer(Match.UNIQUE, "a GPT without --chat", (), INPUT_COLUMNS)

    def default_max_new_tokens(self) -> int:
        """Returns the length of a whole chat."""
        return max_chat_length(self.model.config, self.model.identity)


class ChatPrediction(PromptCompletion):
    """Answers a user's message, or a list of messages, by the tokenizer's chat template."""

    @classmethod
    def offer(cls, model: OpenedModel, options: Mapping[str, Any]) -> Offer | None:
        """Offers to serve a GPT if --chat or --system is given."""
        if not (model.is_causal_lm and options.keys() & {"chat", "system"}):
            return None
        return Offer(Match.OPTION, "--chat", ["chat", "system"], ("prompt", "messages", "context", "ignore"))

    @classmethod
    def options_for_file(cls, model: OpenedModel, file: str, columns: Mapping[str, str]) -> dict[str, Any]:
        """Returns --chat for a table that has whole conversations, and no column of plain inputs."""
        if not model.is_causal_lm:
            return {}
        if columns or not table_format(file):
            return {"chat": True} if "messages" in columns else {}
        keys = []
        with suppress(DataError):  # Reading the file reports it.
            keys = column_names(file, [Column([*MESSAGES, *INPUT_COLUMNS], "")])
        return {"chat": True} if find_column(MESSAGES, keys) and not find_column(INPUT_COLUMNS, keys) else {}

    @classmethod
    def options_for_inputs(cls, model: OpenedModel, inputs: Sequence[Any]) -> dict[str, Any]:
        """Returns --chat if any input is a list of messages."""
        return {"chat": True} if model.is_causal_lm and any(map(_is_conversation, inputs)) else {}

    def read(self, file: str, columns: Mapping[str, str], header: bool | None) -> Sequence[Any]:
        """Returns a text file's lines, or a table's conversations without the answers that end them."""
        if not (table_format(file) or columns):
            return read_lines(file)
        trained = ChatFormat.of(self.model.identity).columns
        chosen = columns_like_training(file, trained, columns, needs_answers=False)
        return list(ChatTable(file, chosen, needs_answers=False).prompts())

    def encode(self, inputs: Sequence[Any]) -> list[list[int]]:
        """Returns the ids that ask for each input's answer. Raises for one that the model has no room to answer."""
        chat, limit, prompts = self._chat, self.model.config.position_limit, []
        for number, given in enumerate(inputs, 1):
            where, messages, tools = (
                given if isinstance(given, Conversation) else (f"input {number}", given, None)
            )
            if (system := self.options.get("system")) is not None:
                messages = _with_system(messages, system)
            try:
                prompt = chat.prompt(messages, tools=tools)
            except TokenizerError as error:
                raise TrainError(f"{where}: {error}") from error
            if limit and len(prompt) >= limit:
                raise TrainError(
                    f"{where} has {len(prompt):,} tokens, and the model reads {limit:,}; shorten it."
                )
            prompts.append(prompt)
        return prompts

    def row(self, given: Any, prompt: list[int], ids: list[int]) -> Prediction:
        """Returns the input with its answer, and with the answer's reasoning if there is any."""
        shown = given.messages if isinstance(given, Conversation) else given
        return {"input": shown, **answer_fields(self._chat.decode(ids))}

    def end_ids(self) -> list[int]:
        """Returns the model's end tokens, and the one that ends a turn."""
        turn_end = self._chat.end_id
        return super().end_ids() + ([] if turn_end is None else [turn_end])

    @cached_property
    def _chat(self) -> Chat:
        """Returns the model's chat formatter, and raises if its tokenizer has no chat template."""
        if self.model.tokenizer.chat_template is None:
            raise TrainError(
                "the model's tokenizer has no chat template, so it has not learnt to chat. Leave out --chat, or tune "
                "it with data.kind=chat."
            )
        allow_special = ChatFormat.of(self.model.identity).allow_special
        return Chat(self.model.tokenizer, allow_special=bool(allow_special))


def _is_conversation(given: Any) -> bool:
    return isinstance(given, Conversation) or (
        isinstance(given, list) and any(isinstance(one, dict) for one in given)
    )


def _with_system(given: Any, system: str) -> list[Message]:
    """Returns new messages that start with this system message, which goes before the text of any that they have."""
    messages = (
        [{"role": "user", "content": given}] if isinstance(given, str) else [dict(one) for one in given]
    )
    if not system.strip() and not any(message["role"] == "system" for message in messages):
        return [{"role": "system", "content": system}, *messages]  # This replaces a template's default one.
    add_system_message(messages, system)
    return messages


def answer_fields(answer: Answer) -> dict[str, Any]:
    """Returns a chat's answer as it stands in a row of predictions."""
    return {"pred": answer.text} | ({"reasoning": answer.reasoning} if answer.reasoning else {})
