"""Fine-tuning T5 on pairs of texts."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import partial

import numpy as np

from megalith.eval import EvalError, Scorer
from megalith.indexed_data import (
    Mixture,
    PairSamples,
    Records,
    RecordWriter,
    SampleSource,
    pair_batch,
    temperature_probabilities,
)
from megalith.train.checkpoint.prompts import PromptFormat, end_ids
from megalith.train.config.run import RunConfig
from megalith.train.errors import Problems, TrainError
from megalith.train.interfaces.data import Portion, Rows, TrainingData, digest_of
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.pairs.reading import PairReading
from megalith.train.tasks.pairs.settings import PairData, PairFiles, ScoredFiles
from megalith.train.tasks.pairs.texts import PairSurvey, PairTexts, filled_pairs, fit_tokenizer
from megalith.train.tasks.shared import text
from megalith.train.tasks.shared.decoded import Decoded, Scoring
from megalith.train.tasks.shared.prediction_files import predictions_file
from megalith.train.tasks.shared.showing import marked
from megalith.train.tasks.shared.streaming import cached, chunks, within_reach

logger = logging.getLogger("megalith.train")


class _StoredPairs:
    """The samples of `PairSamples`, from records of its ids."""

    def __init__(self, records: Records, pad_id: int, start_id: int) -> None:
        self._records, self._special_ids = records, {"pad_id": pad_id, "start_id": start_id}
        self.cut: dict[str, int] = records.facts
        """How many sources and how many targets are cut."""

    def __len__(self) -> int:
        return len(self._records)

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return pair_batch([self._records[index] for index in indices], **self._special_ids)


class _Pairs(Rows):
    def __init__(
        self, sets: list[_StoredPairs], texts: list[PairSurvey], config: RunConfig, data: PairData
    ) -> None:
        lengths = [len(rows) for rows in sets]
        shares = data.probabilities or temperature_probabilities(lengths, data.temperature)
        source: SampleSource = sets[0] if len(sets) == 1 else Mixture(sets, shares, seed=config.seed)
        mixing = ["seed", "data.temperature", "data.probabilities"] * (len(sets) > 1)
        super().__init__(source, config, [file.as_data_file() for file in texts], shaped_by=mixing)
        self._has_blank_pairs = any(file.pairs < file.line_count for file in texts)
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
                texts.append(PairSurvey.of(source, target, data, tokenizer))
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
        sets = [self._stored(file) for file in texts]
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
                f"Of the {len(samples):,} pairs of {file}, {samples.cut['source']:,} have their source cut, and "
                f"{samples.cut['target']:,} their target"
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
        self._check_lengths(part, framing)
        samples = self._tokenise(framing, texts.sources, texts.targets, source)
        _warn_of_cuts(part, framing, source, len(samples), _cuts(samples))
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
        prompts, chosen = self._prompt_format(framing), np.sort(rows[:count])
        return Decoded(
            samples,
            name,
            Scoring(
                scorer,
                [samples.ids(row)[0].tolist() for row in chosen],
                [texts.sources[row] for row in chosen],
                [texts.targets[row] for row in chosen],
                self._tokenizer.decode,
                end_ids(self._model, self._tokenizer),
                prompts.max_new_tokens,
                output,
            ),
            indices=chosen,
            micro_size=files.micro_batch_size or batch.micro_size,
            global_size=global_size,
            digest=digest_of(texts.digest(), astuple(prompts), scorer.name),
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

    def _stored(self, survey: PairSurvey) -> _StoredPairs:
        data, files, paths = self._data, self._data.train, (survey.source_file, survey.target_file)
        reading, longest = PairReading.of(data), max(files.max_source_length, files.max_target_length)

        def build(writer: RecordWriter) -> dict[str, int]:
            cut = Counter[str]()
            for chunk in chunks(filled_pairs(*paths, reading), lambda pair: pair):
                sources, targets = ([within_reach(pair[side], longest) for pair in chunk] for side in (0, 1))
                samples = self._tokenise(files, sources, targets, survey.source_file)
                for row in range(len(samples)):
                    writer.add(*samples.ids(row))
                cut.update(_cuts(samples))
            return dict(cut)

        self._check_lengths("train", files)
        settings = reading, astuple(self._prompt_format(files))
        stored = _StoredPairs(
            cached(build, paths, data.cache_dir, self._tokenizer, *settings), self._pad_id, self._start_id
        )
        _warn_of_cuts("train", files, survey.source_file, len(stored), stored.cut)
        return stored

    def _check_lengths(self, part: str, files: PairFiles) -> None:
        for side in ("source", "target"):
            text.check_length(
                self._model, getattr(files, f"max_{side}_length"), f"data.{part}.max_{side}_length"
            )

    def _tokenise(
        self, files: PairFiles, sources: Sequence[str], targets: Sequence[str], path: str
    ) -> PairSamples:
        return PairSamples(
            sources,
            targets,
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


def _cuts(samples: PairSamples) -> dict[str, int]:
    return {"source": samples.num_cut_sources, "target": samples.num_cut_targets}


def _warn_of_cuts(part: str, files: PairFiles, path: str, total: int, cuts: Mapping[str, int]) -> None:
    for side, count in cuts.items():
        if count:
            logger.warning(
                f"{count:,} of the {total:,} pairs of {path} have their {side} cut on the {files.cut}; "
                f"raise `data.{part}.max_{side}_length` to keep them whole."
            )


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
