"""The base of the tasks that train on pairs of a chosen and a rejected answer."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, ClassVar

from megalith.models import ModelConfig
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Portion, TrainingData
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.tasks.shared import text
from megalith.train.tasks.shared.chats.encoder import writes_date
from megalith.train.tasks.shared.chats.tokenizer import prepare_tokenizer
from megalith.train.tasks.shared.preferences.encoder import ComparisonEncoder
from megalith.train.tasks.shared.preferences.objective import (
    ComparisonObjective,
    ComparisonSamples,
    ComparisonSpec,
)
from megalith.train.tasks.shared.preferences.pairs import ComparisonSet, read_pairs
from megalith.train.tasks.shared.preferences.scoring import ComparisonEvaluation
from megalith.train.tasks.shared.preferences.settings import (
    FORMAT_KEY,
    TIME_KEY,
    ComparisonData,
    ComparisonFormat,
)
from megalith.train.tasks.shared.scored_sets import ScoredSet, build_evaluations
from megalith.train.tasks.shared.showing import marked
from megalith.train.tasks.shared.training_files import MixedRows, read_training_files

logger = logging.getLogger("megalith.train")


class ComparisonTask(Task):
    """Reads the files of preferences. A subclass gives the model and its loss."""

    encoder_class: ClassVar[type[ComparisonEncoder]]
    data: ComparisonData
    encoder: ComparisonEncoder
    objective: ComparisonObjective
    samples: ComparisonSamples
    """The training pairs."""

    @abstractmethod
    def make_objective(self, model: ModelConfig, uses_template: bool) -> ComparisonObjective:
        """Returns the loss, with the model as the task needs it. `uses_template` is whether the pairs are chats."""

    @abstractmethod
    def loss_settings(self) -> object:
        """Returns the settings that decide what the loss and the scores mean."""

    def samples_of(self, sets: list[ComparisonSet]) -> ComparisonSamples:
        """Returns the samples of some files."""
        return ComparisonSamples(sets)

    def open(self) -> None:
        """Prepares the tokenizer and the model, and tokenizes the training files."""
        data = self.config.data
        assert isinstance(data, ComparisonData)
        self.data = data
        tokenizer = text.open_tokenizer(self.config, self.resumed)
        # No token can be added here, since the pretrained model is the measure of the answers.
        tokenizer = prepare_tokenizer(
            tokenizer, self.resumed, template_file=data.chat_template, wanted=False, uses_template=True
        )
        model = text.with_vocabulary(self.config, tokenizer)
        # Some templates write the date, which must not change when the run is resumed.
        began = self.resumed and self.resumed.identity.get(TIME_KEY)
        now = datetime.fromisoformat(began) if began else datetime.now()
        self.encoder = self.encoder_class(tokenizer, model, data, now)
        text.check_length(model, self.encoder.max_length, "data.max_length")
        self.sample_length = data.sample_shape(model).length
        self.objective = self.make_objective(
            model, uses_template=False
        )  # The checks of other files need one.

        sets = read_training_files(self, data.train, lambda file, _: self._read(file))
        is_plain = all(pairs.facts["plain"] == len(pairs) for pairs in sets)
        uses_template = model.has_decoder and not is_plain
        self._check_format(sets, uses_template)
        if is_plain:  # Then the model learns no template, and other files' texts must not be put into one.
            self.encoder = self.encoder_class(
                tokenizer, model, data.model_copy(update={"plain_text": True}), now
            )
        self.tokenizer = self.encoder.chats.tokenizer if uses_template else tokenizer
        self.objective = self.make_objective(model, uses_template)
        self.samples = self.samples_of(sets)

    def model(self) -> ModelSpec:
        """Returns the model with the task's loss."""
        return ComparisonSpec(self.objective)

    def training_data(self) -> TrainingData:
        """Returns the pairs of all training files, joined."""
        sets, total = self.samples.sets, len(self.samples)
        return MixedRows(
            self.samples,
            self.config,
            files=[DataFile(pairs.file, f"{len(pairs):,} pairs", pairs.digest) for pairs in sets],
            portions=[
                Portion(one.file, len(one), len(one) / total, tokens=one.facts["tokens"]) for one in sets
            ],
            shaped_by=(),
        )

    def evaluations(self, part: Part) -> list[Evaluation]:
        """Returns an evaluation for each of the part's files."""
        return build_evaluations(self.config, part, self._evaluation)

    def logged(self, statistics: Mapping[str, Any], samples: int) -> Mapping[str, Any]:
        """Returns the objective's statistics as means over the step's pairs."""
        return {**statistics, **{name: statistics[name] / samples for name in self.objective.statistics}}

    def identity(self) -> dict[str, str | None]:
        """Adds the format, by which `test` and `predict` read their inputs as training did."""
        identity, fields = super().identity(), set(ComparisonFormat.model_fields)
        identity[FORMAT_KEY] = self.encoder.form.model_dump_json(include=fields, exclude_defaults=True)
        if writes_date(self.encoder.tokenizer):
            identity[TIME_KEY] = self.encoder.now.isoformat()
        return identity

    def describe(self) -> Iterator[str]:
        """Yields each file's columns and counts, and the first pair."""
        for pairs in self.samples.sets:
            facts = pairs.facts
            yield (
                f"{pairs.file}: columns {', '.join(facts['columns'].values())}; {facts['rows']:,} pairs, of which "
                f"{facts['rows'] - len(pairs):,} are left out and {facts['cut']:,} cut to {self.encoder.max_length:,} "
                f"tokens; {'joined as plain text' if facts['plain'] else 'read as chats'}"
            )
        yield "First pair, with the answers in ⟦⟧:"
        yield from (f"  {line}" for line in self.describe_sample({"pairs": self.samples.sets[0][0]}))

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        """Yields a pair's two sequences, with their answers marked."""
        for name, (ids, marks) in zip(("chosen:  ", "rejected:"), sample["pairs"], strict=True):
            yield f"{name} {marked(self.encoder.tokenizer, ids.tolist(), marks)}"

    def _read(self, file: str) -> ComparisonSet:
        return read_pairs(file, self.encoder, is_training=True, cache_dir=self.data.cache_dir)

    def _evaluation(self, scored: ScoredSet) -> Evaluation:
        samples = self.samples_of([self._read(scored.file)])
        return ComparisonEvaluation(samples, self.objective, scored, self.loss_settings())

    def _check_format(self, sets: list[ComparisonSet], uses_template: bool) -> None:
        """Raises if a setting of the format would be ignored, and tells of a template that the model may not know."""
        has_texts = any(pairs.facts["plain"] for pairs in sets)
        if uses_template and self.config.init_from and self.encoder.tokenizer.chat_template is None:
            logger.info(
                'The tokenizer has no chat template, so the pairs are written as "User: ..." and "Assistant: ...". '
                "If the model has learnt another form, give `data.chat_template`, or texts with `data.plain_text`=true."
            )
        if self.data.chat_template and not uses_template:
            raise TrainError(
                "`data.chat_template` is set, but no training pair goes through a template; remove it."
            )
        if not (has_texts or self.data.plain_text or (self.data.add_bos and self.data.add_eos)):
            raise TrainError("`data.add_bos` and `data.add_eos` are only for `data.plain_text`; remove them.")
