"""The training samples of a pretraining run: a blend of its datasets, in which each keeps its own position."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from megalith.indexed_data import BlendPlan, SampleSource
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.progress import Progress
from megalith.train.config.fields import flatten
from megalith.train.errors import Problems, TrainError
from megalith.train.interfaces.data import Order, Portion, TrainingData
from megalith.train.migrations.resuming import report_other_samples
from megalith.train.tasks.pretraining.blending import BlendHistory
from megalith.train.tasks.pretraining.corpora import Chosen, Corpora
from megalith.train.tasks.pretraining.datasets import data_files, merged_by_name
from megalith.train.tasks.pretraining.overlap import count_trained_tokens
from megalith.train.tasks.pretraining.samples import SampleBuilder

_ORDER_FIELDS = ("seed", "data.seq_length", "data.order", "data.shuffle_documents", "data.short_probability")
_REQUEST_MARGIN = 1.006  # A blend asks each dataset for 0.5% more than its share.


class BlendedData(TrainingData):
    """Draws a stream of samples from the training parts of the datasets, by their weights."""

    epoch_rule = "stream"

    def __init__(self, corpora: Corpora, builder: SampleBuilder) -> None:
        self._corpora, self._builder = corpora, builder
        self._datasets, self._listing = corpora.datasets["training"], corpora.listings["training"]
        self.tokens_per_sample = corpora.data.seq_length
        self._earlier_blends = corpora.resumed.progress.blends if corpora.resumed else []
        earlier_files = (file for blend in self._earlier_blends for file in blend.files)
        self.files = data_files(self._listing.datasets, earlier_files)

    def order_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the fields that decide the samples. Of `data.split`, only the training part's size counts."""
        split = settings["data.split"]
        sizes = [self._corpora.tokens_before(dataset, "validation", split) for dataset in self._datasets]
        return {field: settings[field] for field in _ORDER_FIELDS} | {"data.split": sizes}

    def goes_on_from(self, earlier: Checkpoint) -> bool:
        """Returns False if every dataset is new, or one was written over: either is more likely a mistake."""
        known = BlendHistory(self.files, self._earlier_blends).drawn_from()
        names = {file.name for file in earlier.data}
        new = [file for number, file in enumerate(self.files) if number not in known]
        return len(new) < len(self.files) and not any(file.name in names for file in new)

    def settle(self, progress: Progress, earlier: Checkpoint | None, total_samples: int) -> None:
        """Plans the blend up to the end of the run, and records its phases in `progress`."""
        report_other_samples(earlier, self._is_recut)
        config, data = self._corpora.config, self._corpora.data
        now = self.order_settings(flatten(config.model_dump()))
        has_same_samples = earlier is not None and self.order_settings(flatten(earlier.config)) == now
        history = BlendHistory(self.files, self._earlier_blends if has_same_samples else [])
        schedule = self._schedule(progress)
        self._weights = schedule[0][1]
        request = total_samples - progress.consumed_samples
        history.go_on(schedule, min(request, self._within_one_pass()) if data.phases else request)
        progress.blends, self._history = history.records, history
        self._plan = BlendPlan(
            history.phases(total_samples), seed=config.seed, order=data.order, cache_dir=data.cache_dir
        )
        self._order = _InOrder(progress.consumed_samples - progress.data_position - history.records[0].start)

    def trained_tokens(self, earlier: Checkpoint | None) -> dict[str, int]:
        """Returns the tokens of each dataset that the run trains on. Raises if it would also score any."""
        return count_trained_tokens(self._corpora, self.files, earlier)

    def epoch_length(self) -> int:
        """Returns the samples in one pass over all the datasets. Raises if there are none."""
        if not any(self._lengths):
            raise TrainError(
                f"the training data is shorter than one sample of {self._corpora.data.seq_length:,} tokens, so it "
                "has no epochs to count; add data, or lower `data.seq_length`."
            )
        return sum(self._lengths)

    def check(self) -> None:
        """Raises if the samples of a dataset cannot be counted."""
        self._lengths  # noqa: B018

    def portions(self) -> list[Portion]:
        """Returns what each corpus gives to training, with those that have left the blend."""
        portions = self._portions()
        if len(self._history.records) > 1:
            counts = self._plan.counts()
            portions = [
                portion._replace(drawn=counts.get(number, 0)) for number, portion in enumerate(portions)
            ]
        return merged_by_name(portions)

    def phases(self) -> list[tuple[range, list[Portion]]]:
        """Returns each phase's samples, and what each corpus gives to it. A blend that never changes has none."""
        if len(self._history.records) == 1:
            return []
        portions = self._portions()
        found, start = [], self._history.records[0].start
        for phase, counts in self._plan.counts_by_phase():
            total = sum(phase.weights.values())
            own = (
                portions[number]._replace(share=weight / total, drawn=counts[number])
                for number, weight in phase.weights.items()
            )
            found.append((range(start, start + phase.length), merged_by_name(own)))
            start += phase.length
        return found

    def samples(self, requests: Sequence[int]) -> tuple[SampleSource, Order]:
        """Returns the planned samples and their order. It builds their indices, unless those are cached."""
        makers = [
            partial(self._builder.build, one.dataset, one.documents, "training") for one in self._chosen
        ]
        return self._plan.samples(dict(enumerate(makers))), self._order

    def _schedule(self, progress: Progress) -> list[tuple[int, list[float]]]:
        """Returns the sample at which each remaining phase starts, with its weights. The first is the present one."""
        data = self._corpora.data
        lengths = [phase.tokens or 0 for phase in (data.phases or [])[:-1]]
        starts = [
            progress.consumed_samples + max(0, -((progress.consumed_tokens - tokens) // data.seq_length))
            for tokens in itertools.accumulate(lengths, initial=0)
        ]
        # Of several phases with one start, all but the last are over.
        return [*dict(zip(starts, map(self._listing.weights, data.blends("training")), strict=True)).items()]

    def _within_one_pass(self) -> int:
        """Returns a number of samples for which the present blend needs no dataset twice.

        Megatron shuffles all passes together, so a phase that ended early would repeat some text and miss other text.
        """
        total = sum(self._weights)
        sizes = (
            length * total / weight
            for length, weight in zip(self._lengths, self._weights, strict=True)
            if weight
        )
        return max(1, int(min(sizes) / _REQUEST_MARGIN))

    def _portions(self) -> list[Portion]:
        """Returns a portion for each dataset that the run has or has had, with its present share."""
        present = self._corpora.portions("training", self._chosen, self._lengths, self._weights)
        return present + [Portion(file.name, 0, 0) for file in self._history.files[len(present) :]]

    @cached_property
    def _chosen(self) -> list[Chosen]:
        """Returns each dataset's training documents."""
        return [
            Chosen(n, one.dataset, one.numbers) for n, one in enumerate(self._corpora.documents("training"))
        ]

    @cached_property
    def _lengths(self) -> list[int]:
        """Returns the samples in one pass over each dataset."""
        problems, lengths = Problems(), []
        for one in self._chosen:
            with problems.noting():
                lengths.append(self._builder.training_count(one.dataset, one.documents))
        problems.raise_any()
        return lengths

    def _is_recut(self) -> bool:
        """Returns whether a dataset is read in other units than it is stored in: sentences or whole documents."""
        if self._corpora.joins_sentences:
            return self._datasets != self._listing.datasets
        one_pass = (self._builder.build(one.dataset, one.documents, "training") for one in self._chosen)
        return any(getattr(samples, "is_recut", False) for samples in one_pass)


class _InOrder(NamedTuple):
    """Takes the samples of a plan one after another, since the plan has already shuffled them."""

    origin: int
    """The sample at position 0. It is not the first if the data has been restarted."""

    def take(self, position: int, size: int) -> tuple[np.ndarray, int]:
        """Returns the indices of the batch at a position, and the position that follows it."""
        return self.origin + np.arange(position, position + size), position + size
