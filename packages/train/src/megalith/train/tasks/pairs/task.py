"""Trains a T5 to write the target of each source."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import astuple

import numpy as np

from megalith.indexed_data import Mixture, temperature_probabilities
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.progress import Progress
from megalith.train.checkpoint.prompts import end_ids
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Portion, TrainingData, digest_of
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.migrations.resuming import report_other_samples
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.pairs.pair_format import PairFormat
from megalith.train.tasks.pairs.samples import PairEncoder, StoredPairs, count_cuts
from megalith.train.tasks.pairs.settings import PairData, PairFiles, ScoredPairs
from megalith.train.tasks.pairs.texts import PairSummary, PairTexts
from megalith.train.tasks.pairs.tokenizer import fit_tokenizer
from megalith.train.tasks.shared import text
from megalith.train.tasks.shared.generation_evaluation import GenerationEvaluation, GenerationSet
from megalith.train.tasks.shared.scored_sets import ScoredSet, build_evaluations
from megalith.train.tasks.shared.showing import marked
from megalith.train.tasks.shared.training_files import MixedRows, read_training_files

logger = logging.getLogger("megalith.train")


class _PairRows(MixedRows):
    """The mixed training rows of pairs, which also tell a resumed run if its samples have changed."""

    has_blank_pairs = False

    def settle(self, progress: Progress, earlier: Checkpoint | None, total_samples: int) -> None:
        """Records how the files are mixed, and tells the user if the run began with other samples."""
        report_other_samples(earlier, lambda: self.has_blank_pairs)
        super().settle(progress, earlier, total_samples)


class PairTask(Task):
    """Fine-tunes a sequence-to-sequence model. The loss is the cross-entropy of each target's tokens and its EOS."""

    tokenizer: Tokenizer

    def open(self) -> None:
        """Reads the training files, fits the tokenizer and the model to them, and tokenizes them."""
        config, data = self.config, self.config.data
        assert isinstance(data, PairData)
        self._data, self._format = data, PairFormat.of(data)
        self.sample_length = data.train.max_source_length + data.train.max_target_length
        self.tokenizer = text.open_tokenizer(config, self.resumed)
        if self.tokenizer.pad_id is None or self.tokenizer.eos_id is None:
            raise TrainError(
                "fine-tuning needs a tokenizer with padding and end-of-sequence tokens; "
                "name T5's own as `tokenizer.source`."
            )
        self._model = text.named_model(config)
        # Google's T5s are the ones with relative positions and a tokenizer that has no BOS.
        if config.init_from and self._model.positions == "relative" and self.tokenizer.bos_id is None:
            _warn_unless_wrapped_like_google(data.train)

        self._summaries = read_training_files(
            self, data.train, lambda source, target: PairSummary.of(source, target, data, self.tokenizer)
        )
        self.tokenizer = fit_tokenizer(
            self.tokenizer, self._summaries, data, is_resumed=self.resumed is not None
        )
        encoder = self._encoder(data.train)
        self.prompts = encoder.prompts
        model = text.with_vocabulary(config, self.tokenizer, may_grow=data.add_characters)
        self._model = model.model_copy(update={"decoder_start_id": encoder.start_id})
        self._check_lengths("train", data.train)
        self._sets = [self._tokenize(encoder, summary) for summary in self._summaries]

    def model(self) -> ModelSpec:
        """Returns the T5."""
        return TransformerSpec(self._model)

    def training_data(self) -> TrainingData:
        """Returns the training pairs. Several files are mixed by `data.probabilities` or `data.temperature`."""
        data, sets = self._data, self._sets
        shares = data.probabilities or temperature_probabilities(list(map(len, sets)), data.temperature)
        is_mixed = len(sets) > 1
        rows = _PairRows(
            Mixture(sets, shares, seed=self.config.seed) if is_mixed else sets[0],
            self.config,
            files=[summary.as_data_file() for summary in self._summaries],
            portions=[
                Portion(summary.source_file, len(samples), share / sum(shares))
                for summary, samples, share in zip(self._summaries, sets, shares, strict=True)
            ],
            shaped_by=["seed", "data.temperature", "data.probabilities"] if is_mixed else [],
        )
        rows.has_blank_pairs = any(summary.pairs < summary.line_count for summary in self._summaries)
        return rows

    def evaluations(self, part: Part) -> list[Evaluation]:
        """Returns an evaluation for each of the part's files, which generates every chosen row's target."""
        return build_evaluations(self.config, part, self._evaluation)

    def identity(self) -> dict[str, str | None]:
        """Adds the columns and templates, by which `test` and `predict` read tables as training did."""
        return {**super().identity(), **self._format.as_identity()}

    def tokens(self, work: Mapping[str, float]) -> tuple[float, float]:
        """Returns the tokens of a step's sources and targets together, with padding and without."""
        return work["padded"] + work["padded_targets"], work["real"] + work["real_targets"]

    def describe(self) -> Iterator[str]:
        """Yields how many of each file's pairs are cut, and the first example."""
        for summary, samples in zip(self._summaries, self._sets, strict=True):
            yield (
                f"Of the {len(samples):,} pairs of {summary.source_file}, {samples.cuts['source']:,} have their source "
                f"cut, and {samples.cuts['target']:,} their target"
            )
        batch = self._sets[0].batch(np.array([0]))
        source, target = batch["tokens"][0], batch["labels"][0]
        shown_source = marked(self.tokenizer, source, [False] * len(source))
        shown_target = marked(self.tokenizer, target, [True] * len(target))
        yield "The first example, with what is trained between ⟦ and ⟧:"
        yield f"  {shown_source} → {shown_target}"

    def _encoder(self, files: PairFiles) -> PairEncoder:
        return PairEncoder.of(self.tokenizer, files, self._data.allow_special)

    def _check_lengths(self, part: str, files: PairFiles) -> None:
        text.check_length(self._model, files.max_source_length, f"data.{part}.max_source_length")
        text.check_length(self._model, files.max_target_length, f"data.{part}.max_target_length")

    def _tokenize(self, encoder: PairEncoder, summary: PairSummary) -> StoredPairs:
        """Returns a training set's tokenized pairs through the cache, and warns if some were cut."""
        samples = encoder.encode_files(
            summary.source_file, summary.target_file, self._format, self._data.cache_dir
        )
        encoder.warn_of_cuts("train", summary.source_file, len(samples), samples.cuts)
        return samples

    def _evaluation(self, scored: ScoredSet) -> Evaluation:
        """Reads and tokenizes a set of pairs, and returns an evaluation that scores the generated targets."""
        settings: ScoredPairs = scored.settings
        files = settings.with_defaults_from(self._data.train)
        encoder, scorer = self._encoder(files), scored.scorer()
        assert scorer is not None
        if encoder.start_id != self._encoder(self._data.train).start_id:
            raise TrainError(
                f"`data.{scored.part}.pad_as_bos` must equal `data.train.pad_as_bos`: a model has one start token."
            )
        texts = PairTexts.read(scored.file, scored.targets, self._format)
        scorer.check_labels(texts.targets_by_line(), texts.target_file)
        self._check_lengths(scored.part, files)
        samples = encoder.encode(texts.sources, texts.targets, scored.file)
        encoder.warn_of_cuts(scored.part, scored.file, len(samples), count_cuts(samples))

        chosen = scored.choose_rows(len(samples), shuffle=settings.shuffle, drop_last=settings.drop_last)
        generation = GenerationSet(
            prompts=[samples.ids(row)[0].tolist() for row in chosen],
            inputs=[texts.sources[row] for row in chosen],
            references=[texts.targets[row] for row in chosen],
            scorer=scorer,
            decode=self.tokenizer.decode,
            end_ids=end_ids(self._model, self.tokenizer),
            max_new_tokens=files.max_target_length,
            predictions_file=scored.predictions_file(),
        )
        return GenerationEvaluation(
            samples,
            scored.name,
            generation,
            indices=chosen,
            micro_size=scored.micro_size,
            global_size=scored.global_size,
            digest=digest_of(texts.digest(), astuple(encoder.prompts), scorer.name),
        )


def _warn_unless_wrapped_like_google(files: PairFiles) -> None:
    """Warns unless inputs have a final EOS and no BOS, as Google's T5 was trained."""
    fixes = [
        f"`data.train.{field}`={wanted}"
        for field, wanted in (("add_eos", True), ("add_bos", False))
        if getattr(files, field) != wanted
    ]
    if fixes:
        logger.warning(
            "Google's T5 was trained on inputs with no BOS and a final EOS, and does worse on others. "
            f"Add {' '.join(fixes)} to the command."
        )
