"""Opens the datasets that a list of prefixes, folders and patterns names, and deals its weights out to them."""

import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath

from megalith.indexed_data import MANY_SHARDS, IndexedDataset, ObjectCache, OutageError, find_datasets
from megalith.train.errors import Problems
from megalith.train.tasks.pretraining.settings import IndexedData

_THREADS = 16


class Listing:
    """The datasets of one list of prefixes, in order. An entry whose weight is always 0 is not opened.

    `blends` are all the weights that the list is given, each with a number for each entry, or None. An entry that
    cannot be opened is noted in `problems`.
    """

    def __init__(
        self,
        prefixes: Sequence[str],
        blends: Sequence[Sequence[float] | None],
        data: IndexedData,
        cache: ObjectCache,
        problems: Problems,
    ) -> None:
        def open_dataset(prefix: str) -> IndexedDataset:
            return IndexedDataset(
                prefix, impl=data.format, mmap=data.mmap, warmup=data.warmup, object_cache=cache
            )

        self.datasets: list[IndexedDataset] = []
        self._entries: list[int] = []
        used = [n for n in range(len(prefixes)) if any(blend is None or blend[n] for blend in blends)]
        # Opening a dataset mostly waits for a disk or a store.
        with ThreadPoolExecutor(_THREADS) as threads:
            opening = {}
            for entry, found in [(n, threads.submit(find_datasets, prefixes[n])) for n in used]:
                if isinstance(outage := found.exception(), OutageError):
                    threads.shutdown(cancel_futures=True)  # Each entry would wait for the store in vain.
                    raise outage
                with problems.noting():
                    opening[entry] = [threads.submit(open_dataset, prefix) for prefix in found.result()]
            for entry, datasets in opening.items():
                with problems.noting():
                    self.datasets += [dataset.result() for dataset in datasets]
                    self._entries += [entry] * len(datasets)
        for dataset in self.datasets:
            dataset.shards = len(self.datasets)
        self._prefixes, self._sizes = prefixes, Counter(self._entries)

    def weights(self, blend: Sequence[float] | None) -> list[float]:
        """Returns each dataset's weight. Those of one entry share its weight by their tokens, as all do for None."""
        if not blend:
            return (
                [float(dataset.num_tokens) for dataset in self.datasets] if len(self.datasets) > 1 else [1.0]
            )
        totals: Counter[int] = Counter()
        for entry, dataset in zip(self._entries, self.datasets, strict=True):
            totals[entry] += dataset.num_tokens
        return [
            blend[entry]
            * (dataset.num_tokens / totals[entry] if self._sizes[entry] > 1 and totals[entry] else 1)
            for entry, dataset in zip(self._entries, self.datasets, strict=True)
        ]

    def is_shard(self, number: int) -> bool:
        """Returns whether a dataset is one of several that a folder or a pattern names."""
        return self._sizes[self._entries[number]] > 1

    def corpus_paths(self) -> list[str]:
        """Returns each dataset's corpus: its own prefix, or the folder or pattern of which it is one of many."""
        return [
            self._prefixes[entry] if self._sizes[entry] > MANY_SHARDS else str(dataset.prefix)
            for entry, dataset in zip(self._entries, self.datasets, strict=True)
        ]

    def corpus_names(self) -> list[str]:
        """Returns each dataset's corpus as a name for metrics: the end of its path that tells it from the others."""
        paths = self.corpus_paths()
        parts = {path: _plain_parts(path) for path in paths}
        names: dict[str, str] = {}
        for depth in range(max(map(len, parts.values()), default=0), 0, -1):
            endings = {path: "_".join(own[-depth:]) for path, own in parts.items()}
            counts = Counter(endings.values())
            names |= {
                path: ending for path, ending in endings.items() if counts[ending] == 1 or path not in names
            }
        return [names.get(path) or "shards" for path in paths]


def _plain_parts(path: str) -> list[str]:
    """Returns the names in a path, without any wildcards and without a dataset's file ending."""
    names = PurePath(re.sub(r"\.(bin|idx)$", "", path)).parts
    plain = (re.sub(r"[_.-]*(\*+|\?+|\[.*?\])[_.-]*", "_", name).strip("_/") for name in names)
    return list(filter(None, plain))
