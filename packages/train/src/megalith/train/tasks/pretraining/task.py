"""Pretraining BERT, GPT or T5 on indexed datasets: their splits, blends and samples."""

import itertools
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, get_args

import numpy as np

from megalith import indexed_data
from megalith.indexed_data import (
    BlendPlan,
    Concatenation,
    GptSamples,
    IndexedDataset,
    SampleSource,
    Vocabulary,
)
from megalith.models import BertConfig, GptConfig, T5Config
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.data_files import recorded_count
from megalith.train.checkpoint.progress import Progress
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.errors import Problems, TrainError
from megalith.train.interfaces.data import Order, Portion, TrainingData, digest_of
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.pretraining import corpora
from megalith.train.tasks.pretraining.blending import BlendHistory, recorded_blends
from megalith.train.tasks.pretraining.mock import mock_dataset
from megalith.train.tasks.pretraining.overlap import check_held_out
from megalith.train.tasks.pretraining.settings import IndexedData
from megalith.train.tasks.shared import text

_PARTS = ("training", "validation", "test")


class PretrainingTask(Task):
    def open(self) -> None:
        data = self.config.data
        assert isinstance(data, IndexedData)
        self._corpora = own = _Corpora(self.config, data, self.resumed)
        self.tokenizer, self.prompts, self.sample_length = own.tokenizer, own.prompts, data.seq_length

    def model(self) -> ModelSpec:
        return TransformerSpec(self._corpora.model)

    def training_data(self) -> TrainingData:
        return self._corpora

    def evaluations(self, part: Part) -> list[Evaluation]:
        return self._corpora.evaluations(part)

    def identity(self) -> dict[str, str | None]:
        """A BERT's sentence labels say that the parts are swapped, and not that the second is from elsewhere."""
        return super().identity() | {"sentence_task": "order"}

    def evaluation_portions(self, part: Part, evaluations: Sequence[Evaluation]) -> list[Portion]:
        return self._corpora.evaluation_portions(part, evaluations[0])

    def tokenizer_evidence(self) -> str:
        return self._corpora.tokenizer_evidence()


class _Corpora(TrainingData):
    epoch_rule = "stream"
    prompts: PromptFormat | None = None

    def __init__(self, config: RunConfig, data: IndexedData, resumed: Checkpoint | None) -> None:
        self._config, self._data, self._resumed = config, data, resumed
        problems, lists = Problems(), {part: data.corpora(part) for part in _PARTS}
        own = {part: corpora.open_datasets(data, *lists[part], problems) for part in _PARTS}
        with problems.noting():
            if not (data.prefixes or data.mock):
                raise TrainError("`data.prefixes` is not set; name the datasets.")
        named = [*itertools.chain(*own.values())]
        with problems.noting():
            indexed_data.split_ranges(data.split, 0)
        with problems.noting():
            text.check_length(text.named_model(config), data.seq_length, "data.seq_length")
        with problems.noting():
            samples = corpora.unverified_samples(named)
            self.tokenizer = tokenizer = text.open_tokenizer(
                config,
                resumed,
                [dataset.tokenizer_record for dataset in named],
                itertools.chain(*samples.values()),
            )
            sizes = {recorded_count(file) for file in resumed.data} if resumed else set()
            for dataset in named:
                # What a resumed run has already accepted is not doubted again.
                is_known = resumed is not None and (
                    dataset not in own["training"] or dataset.num_tokens in sizes
                )
                with problems.noting():
                    corpora.compare(
                        dataset,
                        tokenizer,
                        text.named_model(config),
                        data.trust_tokenizer or is_known,
                        samples.get(dataset, ()),
                    )
            self.model = text.with_vocabulary(config, tokenizer)
        problems.raise_any()

        for part in filter(lambda part: data.mock and (part == "training" or self._has_share(part)), _PARTS):
            own[part] = [IndexedDataset(mock_dataset(part, tokenizer, data.cache_dir))]
        self._stored, self._apart = own["training"], {part for part in get_args(Part) if own[part]}
        if not data.mock and (both := next(filter(self._has_share, sorted(self._apart)), None)):
            raise TrainError(f"the {both} has datasets of its own, so give it a weight of 0 in `data.split`.")
        self._split = "1,0,0" if data.mock else data.split
        self._earlier_blends = recorded_blends(resumed) if resumed else []
        self.files = corpora.data_files(
            self._stored, (f for blend in self._earlier_blends for f in blend.files)
        )
        self._as_stored = {part: own[part] or self._stored for part in _PARTS}
        if isinstance(self.model, GptConfig):
            own = {
                part: [indexed_data.whole_documents(one, data.cache_dir) for one in own[part]] for part in own
            }
        self._datasets = own["training"]
        self._of = {part: own[part] or self._datasets for part in _PARTS}
        self._weights = {
            part: corpora.shares(self._of[part], lists[part if own[part] else "training"][1])
            for part in _PARTS
        }
        self._token_count, self._eod_id = tokenizer.vocab_size, tokenizer.eod_id
        if isinstance(self.model, T5Config):
            text.check_length(self.model, data.decoder_length, "data.decoder_length")
            starts = (self.model.decoder_start_id, tokenizer.bos_id, tokenizer.pad_id)
            start = next((token for token in starts if token is not None), None)
            self.model = self.model.model_copy(update={"decoder_start_id": start})
            self.prompts = PromptFormat(max_length=data.seq_length, max_new_tokens=data.decoder_length)
        elif isinstance(self.model, GptConfig):
            self.prompts = PromptFormat(max_length=data.seq_length, cut="left")

    def order_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        fields = ("seed", "data.seq_length", "data.order", "data.shuffle_documents", "data.short_probability")
        return {field: settings[field] for field in fields} | {
            "data.split": [
                self._tokens_before(d, settings["data.split"], "validation") for d in self._datasets
            ],
        }

    def goes_on_from(self, earlier: Checkpoint) -> bool:
        """Not if no dataset is left, or one was written over. Either is more likely a slip than a new blend."""
        known = BlendHistory(self.files, self._earlier_blends).drawn_from()
        names = {file.name for file in earlier.data}
        new = [file for number, file in enumerate(self.files) if number not in known]
        return len(new) < len(self.files) and not any(file.name in names for file in new)

    def settle(self, progress: Progress, earlier: Checkpoint | None, total_samples: int) -> None:
        now = self.order_settings(flatten(self._config.model_dump()))
        has_same_samples = earlier is not None and self.order_settings(flatten(earlier.config)) == now
        history = BlendHistory(self.files, self._earlier_blends if has_same_samples else [])
        history.go_on(self._weights["training"], progress.consumed_samples, total_samples)
        progress.blends, self._history = history.records, history
        self._plan = BlendPlan(
            history.phases(total_samples),
            seed=self._config.seed,
            order=self._data.order,
            cache_dir=self._data.cache_dir,
        )
        self._order = _InOrder(progress.consumed_samples - progress.data_position - history.records[0].start)

    def departs_from_first_release(self) -> bool:
        if isinstance(self.model, GptConfig):
            return self._datasets != self._stored
        one_pass = (self._samples(dataset, "training", None) for dataset in self._datasets)
        return any(getattr(samples, "is_recut", False) for samples in one_pass)

    def trained_tokens(self, earlier: Checkpoint | None) -> dict[str, int]:
        trained, split = dict(earlier.trained_tokens if earlier else {}), self._split
        for stored, dataset, file in zip(self._stored, self._datasets, self.files, strict=True):
            digest = str(file.digest)
            if earlier and any(old.digest is None and old.size == file.size for old in earlier.data):
                trained[digest] = self._tokens_before(stored, earlier.config["data"]["split"], "validation")
            for part in filter(self._is_scored, get_args(Part)):
                is_exempt = part in self._apart or self._data.allow_overlap
                if not is_exempt and self._tokens_before(dataset, split, part) < trained.get(digest, 0):
                    raise TrainError(
                        f"`data.split` ({split}) would score, as {part} data, text of {file.name} that this run has "
                        f"trained on: its first {trained[digest] / dataset.num_tokens:.0%}. Give training that much; "
                        f"or add `data.allow_overlap`=true if that is meant; or {self._config.new_run_advice}."
                    )
            trained[digest] = max(trained.get(digest, 0), self._tokens_before(dataset, split, "validation"))
        return trained

    def epoch_length(self) -> int:
        if not any(self._training_lengths):
            raise TrainError(
                f"the training data is shorter than one sample of {self._data.seq_length:,} tokens, so it has no "
                "epochs to count; add data, or lower `data.seq_length`."
            )
        return sum(self._training_lengths)

    def check(self) -> None:
        self._training_lengths  # noqa: B018

    def portions(self) -> list[Portion]:
        portions = self._portions("training", self._training_lengths, self._weights["training"])
        if len(self._history.records) == 1:
            return portions
        counts = self._plan.counts()
        portions += [Portion(file.name, 0, 0) for file in self._history.files[len(portions) :]]
        return [portion._replace(drawn=counts.get(number, 0)) for number, portion in enumerate(portions)]

    def evaluation_portions(self, part: Part, evaluation: Evaluation) -> list[Portion]:
        lengths = [len(self._samples(dataset, part, None)) for dataset in self._of[part]]
        if isinstance(evaluation.source, indexed_data.Blend):
            return self._portions(part, lengths, self._weights[part])
        ends = np.minimum(np.cumsum([0, *lengths]), len(evaluation.indices))
        return self._portions(part, lengths, np.diff(ends).tolist())

    def tokenizer_evidence(self) -> str:
        return text.evidence([dataset.tokenizer_record for dataset in self._datasets])

    def samples(self, requests: Sequence[int]) -> tuple[SampleSource, Order]:
        makers = [partial(self._samples, dataset, "training") for dataset in self._datasets]
        return self._plan.samples(dict(enumerate(makers))), self._order

    def evaluations(self, part: Part) -> list[Evaluation]:
        if not self._is_scored(part):
            return []
        if part in self._apart:
            training = {
                stored: self._tokens_before(dataset, self._split, "validation")
                for stored, dataset in zip(self._stored, self._datasets, strict=True)
            }
            check_held_out(self._data, part, self._as_stored[part], training, self._resumed)
        batch = self._config.batch
        assert batch.global_size is not None
        source: SampleSource = Concatenation(
            [self._samples(dataset, part, None) for dataset in self._of[part]]
        )
        count = self._config.validation.count(
            part, len(source), batch.global_size, self._config.validation.drop_last
        )
        if len(self._of[part]) > 1 and count <= len(source) - batch.global_size:
            # A sample of the data keeps the blend's weights.
            source = self._blend(part, count)
        places = [
            (stored.digest, self._range(dataset, part))
            for stored, dataset in zip(self._as_stored[part], self._of[part], strict=True)
        ]
        digest = digest_of(
            places,
            self._data.seq_length,
            self._masked_share(part),
            *["tokens"] * (not self._data.whole_words),
        )
        if isinstance(source, indexed_data.Blend) and not self._was_scored_as(digest):
            weights = self._weights[part]
            digest = digest_of(digest, [f"{weight / sum(weights):.6g}" for weight in weights])
        return [Evaluation(source, indices=np.arange(count), digest=digest)]

    def _was_scored_as(self, digest: str) -> bool:
        """Earlier releases left a blend's weights out of its digest. That stays, until the weights change."""
        earlier, field = self._resumed, "validation_weights" if "validation" in self._apart else "weights"
        if earlier is None or earlier.validation != digest:
            return False
        return bool(earlier.config["data"].get(field) == getattr(self._data, field))

    def _is_scored(self, part: Part) -> bool:
        return 0 not in self._config.validation.limits(part) and (
            part in self._apart or self._has_share(part)
        )

    def _has_share(self, part: str) -> bool:
        return float([*re.split("[,/]", self._data.split), "0", "0"][_PARTS.index(part)]) > 0

    def _masked_share(self, part: str) -> float:
        return (part != "training" and self._data.validation_mask_probability) or self._data.mask_probability

    def _tokens_before(self, dataset: IndexedDataset, split: str, part: str) -> int:
        first = indexed_data.split_ranges(split, self._units(dataset))[_PARTS.index(part)].start
        return len(
            dataset.token_range(
                range(first if isinstance(self.model, GptConfig) else dataset.document_index[first])
            )
        )

    def _units(self, dataset: IndexedDataset) -> int:
        """How many of what a split counts there are."""
        return len(dataset) if isinstance(self.model, GptConfig) else dataset.num_documents

    @cached_property
    def _training_lengths(self) -> list[int]:
        problems, lengths = Problems(), []
        for dataset in self._datasets:
            with problems.noting():
                if isinstance(self.model, GptConfig):
                    sizes = {"seq_length": self._data.seq_length, "vocab_size": self._token_count}
                    lengths.append(GptSamples.count(dataset, self._range(dataset, "training"), **sizes))
                else:
                    lengths.append(len(self._samples(dataset, "training", None)))
        problems.raise_any()
        return lengths

    def _portions(self, part: str, lengths: list[int], weights: list[float]) -> list[Portion]:
        portions = []
        for dataset, length, weight in zip(self._of[part], lengths, weights, strict=True):
            units, bounds = self._range(dataset, part), dataset.document_index
            if isinstance(self.model, GptConfig):
                sequences, documents = units, int(np.diff(bounds.searchsorted([units.start, units.stop]))[0])
            else:
                sequences, documents = range(bounds[units.start], bounds[units.stop]), len(units)
            tokens = len(dataset.token_range(sequences))
            portions.append(Portion(corpora.shown(dataset), length, weight / sum(weights), documents, tokens))
        return portions

    def _blend(self, part: str, request: int) -> SampleSource:
        datasets, weights = self._of[part], self._weights[part]
        requests = indexed_data.blend_requests(weights, request)
        sources = [self._samples(d, part, n) for d, n in zip(datasets, requests, strict=True)]
        return indexed_data.Blend(sources, weights, sum(requests), cache_dir=self._data.cache_dir)

    def _range(self, dataset: IndexedDataset, part: str) -> range:
        count = self._units(dataset)
        units = (
            range(count)
            if part in self._apart
            else indexed_data.split_ranges(self._split, count)[_PARTS.index(part)]
        )
        if not units:
            raise TrainError(
                f"`data.split` ({self._data.split}) leaves the {part} part of {dataset.prefix} empty, as it has "
                f"only {count:,} documents; give that part a larger weight{'' if part == 'training' else ' (or 0)'}."
            )
        return units

    def _samples(
        self, dataset: IndexedDataset, part: str, request: int | None, seed: int | None = None
    ) -> SampleSource:
        """At least `request` samples; None is one pass."""
        data, model, units = self._data, self.model, self._range(dataset, part)
        shared: dict[str, Any] = {
            "num_samples": request,
            "seq_length": data.seq_length,
            "seed": self._config.seed if seed is None else seed,
            "cache_dir": data.cache_dir,
        }
        if isinstance(model, GptConfig):
            return GptSamples(
                dataset,
                units,
                vocab_size=self._token_count,
                eod_id=self._eod_id,
                eod_mask_loss=data.eod_mask_loss,
                reset_position_ids=data.reset_position_ids,
                reset_attention_mask=data.reset_attention_mask,
                shuffle_documents=data.shuffle_documents,
                drop_last=part == "training" or self._config.validation.drop_last,
                **shared,
            )
        shared |= {
            "vocabulary": self._vocabulary,
            "masked_lm_prob": self._masked_share(part),
            "short_seq_prob": data.short_probability,
        }
        if isinstance(model, BertConfig):
            return indexed_data.BertSamples(
                dataset, units, binary_head=model.sentence_head_layers > 0, **shared
            )
        assert model.decoder_start_id is not None
        return indexed_data.SpanCorruptionSamples(
            dataset, units, decoder_length=data.decoder_length, start_id=model.decoder_start_id, **shared
        )

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        tokenizer = self.tokenizer
        if tokenizer.pad_id is None or (isinstance(self.model, T5Config) and not tokenizer.sentinel_ids):
            need = (
                "sentinels: set `tokenizer.extra_ids` to 100"
                if self.model.family == "t5"
                else "a padding token: name another as `tokenizer.source`"
            )
            raise TrainError(f"{self.model.family} pretraining needs a tokenizer with {need}.")
        specials = {
            name: getattr(tokenizer, name) for name in ("cls_id", "sep_id", "mask_id", "bos_id", "eos_id")
        }
        return Vocabulary(
            tokenizer.vocab_size,
            tokenizer.pad_id,
            sentinel_ids=tokenizer.sentinel_ids,
            word_starts=tokenizer.word_starts() if self._data.whole_words else None,
            **specials,
        )


class _InOrder(NamedTuple):
    """The samples of a plan follow each other as they are."""

    origin: int
    """The sample at position 0. It is not the first if the data has been restarted."""

    def take(self, position: int, size: int) -> tuple[np.ndarray, int]:
        return self.origin + np.arange(position, position + size), position + size
