"""Fine-tuning T5 on pairs of texts."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from functools import partial

import numpy as np

from megalith.eval import EvalError, Scorer
from megalith.indexed_data import (
    Mixture,
    PairSamples,
    SampleSource,
    temperature_probabilities,
)
from megalith.train.errors import Problems, TrainError
from megalith.train.extend.data import Portion, Rows, TrainingData, digest_of
from megalith.train.extend.evaluation import Evaluation, Part
from megalith.train.extend.spec import ModelSpec
from megalith.train.extend.task import Task
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.settings.pairs import PairData, PairFiles, ScoredFiles
from megalith.train.settings.run import RunConfig
from megalith.train.storage.prompts import PromptFormat, end_ids
from megalith.train.tasks import text
from megalith.train.tasks.decoded import Decoded, Scoring
from megalith.train.tasks.pair_reading import PairReading
from megalith.train.tasks.pair_texts import PairTexts, fit_tokenizer
from megalith.train.tasks.prediction_files import predictions_file
from megalith.train.tasks.showing import marked

logger = logging.getLogger("megalith.train")


class _Pairs(Rows):
    def __init__(
        self, sets: list[PairSamples], texts: list[PairTexts], config: RunConfig, data: PairData
    ) -> None:
        lengths = [len(rows) for rows in sets]
        shares = data.probabilities or temperature_probabilities(lengths, data.temperature)
        source: SampleSource = sets[0] if len(sets) == 1 else Mixture(sets, shares, seed=config.seed)
        mixing = ["seed", "data.temperature", "data.probabilities"] * (len(sets) > 1)
        super().__init__(source, config, [file.as_data_file() for file in texts], shaped_by=mixing)
        self._has_blank_pairs = any(len(file.lines) < file.line_count for file in texts)
        self._portions = [
            Portion(file.source_file, length, share / sum(shares))
            for file, length, share in zip(texts, lengths, shares, strict=True)
        ]

    def portions(self) -> list[Portion]:
        return self._portions

    def departs_from_first_release(self) -> bool:
        return self._has_blank_pairs


class PairTask(Task):
    def open(self) -> None:
        config, data, resumed = self.config, self.config.data, self.resumed
        assert isinstance(data, PairData)
        self._data = data
        self.tokenizer = self._tokenizer = tokenizer = text.open_tokenizer(config, resumed)
        if tokenizer.pad_id is None or tokenizer.eos_id is None:
            raise TrainError(
                "fine-tuning needs a tokenizer with padding and end-of-sequence tokens; "
                "name T5's own as `tokenizer.source`."
            )
        self._pad_id, self._eos_id = tokenizer.pad_id, tokenizer.eos_id
        self._start_id = self._start_token(data.train)
        self._model = text.named_model(config)
        self.prompts = self._prompt_format(data.train)
        # Google's T5s are the ones with relative positions and a tokenizer that has no BOS.
        if config.init_from and self._model.positions == "relative" and tokenizer.bos_id is None:
            _warn_unless_googles_way(data.train)

        problems, texts = Problems(), []
        for source, target in data.train.sets():
            with problems.noting():
                texts.append(PairTexts.read(source, target, PairReading.of(data)))
        if len(texts) < len(data.train.sets()):  # The review would end here, so look at the other files now.
            for part in ("validation", "test"):
                with problems.noting():
                    self.evaluations(part)
        problems.raise_any()
        self.tokenizer = self._tokenizer = fit_tokenizer(
            tokenizer, texts, data, is_resumed=resumed is not None
        )
        self._model = text.with_vocabulary(config, self.tokenizer, may_grow=data.add_characters).model_copy(
            update={"decoder_start_id": self._start_id}
        )
        sets = [self._tokenise("train", data.train, file) for file in texts]
        self.sample_length = data.train.max_source_length + data.train.max_target_length
        self._pairs = _Pairs(sets, texts, config, data)
        self._sets = [(file.source_file, samples) for file, samples in zip(texts, sets, strict=True)]

    def model(self) -> ModelSpec:
        return TransformerSpec(self._model)

    def training_data(self) -> TrainingData:
        return self._pairs

    def identity(self) -> dict[str, str | None]:
        reading = PairReading.of(self._data)
        return super().identity() | ({"pair_reading": reading.stored()} if reading != PairReading() else {})

    def describe(self) -> Iterator[str]:
        for file, samples in self._sets:
            yield (
                f"Of the {len(samples):,} pairs of {file}, {samples.num_cut_sources:,} have their source cut, and "
                f"{samples.num_cut_targets:,} their target"
            )
        batch = self._sets[0][1].batch(np.array([0]))
        source, target = (
            marked(self._tokenizer, batch[name][0], [is_trained] * batch[name].size)
            for name, is_trained in (("tokens", False), ("labels", True))
        )
        yield "The first example, with what is trained between ⟦ and ⟧:"
        yield f"  {source} → {target}"

    def tokens(self, work: Mapping[str, float]) -> tuple[float, float]:
        return work["padded"] + work["padded_targets"], work["real"] + work["real_targets"]

    def evaluations(self, part: Part) -> list[Evaluation]:
        files: ScoredFiles | None = getattr(self._data, part)
        if files is None or 0 in self.config.validation.limits(part):
            return []
        if self._start_token(files.framed_like(self._data.train)) != self._start_id:
            raise TrainError(
                f"`data.{part}.pad_as_bos` must equal `data.train.pad_as_bos`: a model has one start token."
            )
        try:
            scorers = [
                Scorer(**one.model_dump()) for one in files.metrics or [files.metric] * len(files.sets())
            ]
        except EvalError as error:
            field = "metrics" if files.metrics else "metric.name"
            raise TrainError(f"the {part} metric (`data.{part}.{field}`) cannot be used: {error}") from error
        names = files.names or [f"dataloader{number}" for number in range(len(files.sets()))]
        problems, sets = Problems(), []
        for name, scorer, entry in zip(names, scorers, files.sets(), strict=True):
            with problems.noting():
                sets.append(self._evaluation(part, files, scorer, name, *entry))
        problems.raise_any()
        return sets

    def _evaluation(
        self, part: Part, files: ScoredFiles, scorer: Scorer, name: str, source: str, target: str | None
    ) -> Evaluation:
        texts, framing = (
            PairTexts.read(source, target, PairReading.of(self._data)),
            files.framed_like(self._data.train),
        )
        scorer.check_labels(texts.targets_by_line(), texts.target_file)
        samples = self._tokenise(part, framing, texts)
        batch = self.config.batch
        global_size = files.global_batch_size or batch.global_size
        assert global_size is not None
        count = self.config.validation.count(part, len(samples), global_size, files.drop_last)
        rows = (
            np.random.default_rng(self.config.seed).permutation(len(samples))
            if files.shuffle
            else np.arange(count)
        )
        output = predictions_file(
            files, part, name, [path for paths in self._data.all_sets() for path in paths]
        )
        prompts = self._prompt_format(framing)
        return Decoded(
            samples,
            name,
            Scoring(
                scorer,
                texts.sources,
                texts.targets,
                self._tokenizer,
                prompts,
                end_ids(self._model, self._tokenizer),
                output,
            ),
            indices=np.sort(rows[:count]),
            micro_size=files.micro_batch_size or batch.micro_size,
            global_size=global_size,
            digest=digest_of(texts.as_data_file().digest, astuple(prompts), scorer.name),
        )

    def _start_token(self, files: PairFiles) -> int:
        bos_id = self._tokenizer.bos_id
        return self._pad_id if files.pad_as_bos or bos_id is None else bos_id

    def _prompt_format(self, files: PairFiles) -> PromptFormat:
        before, after = [self._start_id] * files.add_bos, [self._eos_id] * files.add_eos
        return PromptFormat(
            before,
            after,
            files.max_source_length,
            files.cut,
            files.max_target_length,
            bool(self._data.allow_special),
        )

    def _tokenise(self, part: str, files: PairFiles, texts: PairTexts) -> PairSamples:
        path, sources = texts.source_file, texts.sources
        for side in ("source", "target"):
            text.check_length(
                self._model, getattr(files, f"max_{side}_length"), f"data.{part}.max_{side}_length"
            )
        samples = PairSamples(
            sources,
            texts.targets,
            encode=partial(self._tokenizer.encode_batch, allow_special=bool(self._data.allow_special)),
            vocab_size=self._tokenizer.vocab_size,
            pad_id=self._pad_id,
            eos_id=self._eos_id,
            start_id=self._start_id,
            source_bos_id=self._start_id if files.add_bos else None,
            source_eos=files.add_eos,
            max_source_length=files.max_source_length,
            max_target_length=files.max_target_length,
            cut=files.cut,
            name=path,
        )
        for side, count in (("source", samples.num_cut_sources), ("target", samples.num_cut_targets)):
            if count:
                logger.warning(
                    f"{count:,} of the {len(sources):,} pairs of {path} have their {side} cut on the {files.cut}; "
                    f"raise `data.{part}.max_{side}_length` to keep them whole."
                )
        return samples


def _warn_unless_googles_way(files: PairFiles) -> None:
    fixes = [
        f"`data.train.{name}`={wanted}"
        for name, wanted in (("add_eos", True), ("add_bos", False))
        if getattr(files, name) != wanted
    ]
    if fixes:
        logger.warning(
            "Google's T5 was trained on inputs with no BOS and a final EOS, and does worse on others. "
            f"Add {' '.join(fixes)} to the command."
        )
