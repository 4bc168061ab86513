"""Trains a GPT on the answers in conversations."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np

from megalith.indexed_data import Concatenation, Mixture
from megalith.models import ModelConfig
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.interfaces.data import Portion, TrainingData
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.chat.evaluation import chat_evaluation
from megalith.train.tasks.chat.prompt_template import PromptTemplate
from megalith.train.tasks.chat.reader import ChatReader, ChatSet, Checks
from megalith.train.tasks.chat.settings import ChatData, ChatFormat
from megalith.train.tasks.shared import text
from megalith.train.tasks.shared.chats.encoder import writes_date
from megalith.train.tasks.shared.chats.tokenizer import prepare_tokenizer, with_turn_end
from megalith.train.tasks.shared.scored_sets import build_evaluations
from megalith.train.tasks.shared.showing import marked
from megalith.train.tasks.shared.training_files import MixedRows, read_training_files


class ChatTask(Task):
    """Tunes on chats or instructions. The loss is the next-token cross-entropy of each answer and its end token."""

    def open(self) -> None:
        """Prepares the tokenizer and the model, and tokenizes the training files."""
        data = self.config.data
        assert isinstance(data, ChatData)
        self._data = data
        tokenizer = prepare_tokenizer(
            text.open_tokenizer(self.config, self.resumed),
            self.resumed,
            template_file=data.chat_template,
            wanted=data.add_special_tokens,
            uses_template=data.prompt_template is None,
        )
        self._has_own_template = tokenizer.chat_template is not None
        # Some templates write the date, which must not change when the run is resumed.
        began = self.resumed and self.resumed.identity.get("chat_time")
        self._time = datetime.fromisoformat(began) if began else datetime.now()
        self._reader = ChatReader(tokenizer, data, now=self._time, cache_dir=data.cache_dir)
        self.tokenizer = self._reader.tokenizer
        self._model = self._fit_model()
        self.sample_length = data.sample_shape(self._model).length
        if isinstance(template := self._reader.template, PromptTemplate):
            self.prompts = PromptFormat(template.before_prompt, template.after_prompt)
        self._sets = read_training_files(self, data.train, self._read_training_file)

    def model(self) -> ModelSpec:
        """Returns the GPT."""
        return TransformerSpec(self._model)

    def training_data(self) -> TrainingData:
        """Returns the samples of all training files, joined, or mixed by `data.probabilities`."""
        data = self._data
        sources: Any = [chats.samples for chats in self._sets]
        shares = data.probabilities or [len(samples) for samples in sources]
        shaped_by = ["data.pack", "data.probabilities"]
        if data.pack:
            shaped_by.append("data.max_length")
        if data.probabilities:
            shaped_by.append("seed")
        return MixedRows(
            Mixture(sources, shares, seed=self.config.seed) if data.probabilities else Concatenation(sources),
            self.config,
            files=[DataFile(chats.file, f"{chats.rows:,} rows", chats.digest) for chats in self._sets],
            portions=[
                Portion(chats.file, len(chats.samples), share / sum(shares), tokens=chats.tokens)
                for chats, share in zip(self._sets, shares, strict=True)
            ],
            shaped_by=shaped_by,
        )

    def evaluations(self, part: Part) -> list[Evaluation]:
        """Returns an evaluation for each of the part's files."""
        return build_evaluations(
            self.config, part, partial(chat_evaluation, self._reader, self._model, self._data)
        )

    def identity(self) -> dict[str, str | None]:
        """Adds the format and the length, by which `test` and `predict` read their inputs as training did."""
        identity = super().identity()
        format_fields = set(ChatFormat.model_fields)
        identity["chat_format"] = self._data.model_dump_json(include=format_fields, exclude_defaults=True)
        identity["max_length"] = str(self.sample_length)
        if writes_date(self._reader.tokenizer):
            identity["chat_time"] = self._time.isoformat()
        return identity

    def describe(self) -> Iterator[str]:
        """Yields the format, each file's counts, and the first example."""
        if self._data.prompt_template is not None:
            yield f"Format: {self._data.prompt_template}"
        elif self._has_own_template:
            yield f"Format: {self._data.chat_template or 'the chat template of the tokenizer'}"
        else:
            yield 'Format: "User: ..." and "Assistant: ...", since the tokenizer has no chat template'
        yield from map(self._describe_file, self._sets)
        ids, is_trained = self._sets[0].samples.example(0)
        yield f"First row, trained tokens in ⟦⟧: {marked(self._reader.tokenizer, ids.tolist(), is_trained)}"

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        """Yields a line for each example of a sample, with its trained tokens marked."""
        documents = sample["documents"][: sample["lengths"]]
        for positions in np.split(np.arange(len(documents)), np.flatnonzero(np.diff(documents)) + 1):
            tokens, labels = sample["tokens"][positions], sample["labels"][positions]
            ids = [*tokens.tolist(), int(labels[-1])]  # The last token is only a label.
            yield marked(self._reader.tokenizer, ids, [False, *(labels >= 0)])

    def _fit_model(self) -> ModelConfig:
        """Returns the model with an embedding for each token, and set to stop at the token that ends a turn."""
        tokenizer, turn_end = self._reader.tokenizer, self._reader.template.end_id
        model = text.with_vocabulary(self.config, tokenizer, may_grow=bool(self._data.add_special_tokens))
        return with_turn_end(model, tokenizer, turn_end)

    def _read_training_file(self, file: str, targets: str | None) -> ChatSet:
        """Reads, checks and tokenizes one training file, and packs its examples if the settings ask for that."""
        data = self._data
        text.check_length(self._model, self.sample_length, "data.max_length")
        has_accepted_answers = self.resumed is not None and not data.restart
        checks = Checks(
            special_tokens=data.allow_special is None,
            lossy_answers=not (data.allow_lossy_targets or has_accepted_answers),
        )
        chats = self._reader.read(file, self.sample_length, checks=checks)
        chats.warn_of_cuts(self.sample_length, "`data.max_length`")
        if data.pack:
            chats.samples.pack(self.sample_length)
        return chats

    def _describe_file(self, chats: ChatSet) -> str:
        """Returns a line with a training file's columns and its counts of rows, tokens and samples."""
        clauses = [
            f"{chats.file}: columns {', '.join(chats.columns)}",
            f"{chats.rows:,} rows, {chats.cut_rows:,} of them cut to {self.sample_length:,} tokens",
            f"{chats.trained_tokens:,} of {chats.tokens:,} tokens trained",
        ]
        if (examples := chats.samples.example_count) > chats.rows:
            clauses.append(
                f"{examples:,} examples, since the template shows some parts only for the last answer"
            )
        if self._data.pack:
            clauses.append(f"packed into {len(chats.samples):,} samples")
        return "; ".join(clauses)
