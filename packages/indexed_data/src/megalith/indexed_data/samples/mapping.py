"""Groups consecutive sentences into the samples of BERT and T5, exactly as Megatron does."""

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.cache import CachedArrays
from megalith.indexed_data.indexed.dataset import IndexedDataset
from megalith.indexed_data.indexed.token_ids import check_ids
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.samples.splits import check_split

LONGEST_SENTENCE = 512  # Megatron's limit, whatever the sequence length.


def sentence_mapping(
    dataset: IndexedDataset,
    documents: range,
    *,
    num_samples: int | None,
    max_tokens: int,
    min_sentences: int,
    short_seq_prob: float,
    vocab_size: int,
    seed: int,
    cache_dir: StrPath | None,
) -> CachedArrays:
    """Checks the documents, and returns "rows", which has (first sentence, stop, target length) for each sample."""
    check_split(dataset, documents, dataset.num_documents, "documents")
    bounds = np.array(dataset.document_index[documents.start : documents.stop + 1])
    firsts, stops = _usable_documents(dataset, bounds, min_sentences)
    check_ids(dataset, dataset.token_range(range(bounds[0], bounds[-1])), vocab_size, dataset.checked_tokens)
    seed = int(seed) % 2**32

    def build() -> list[np.ndarray]:
        """Groups the sentences, epoch after epoch until there are enough samples, and shuffles the samples."""
        from megalith.indexed_data.kernels.indices import group_sentences, shuffle_rows

        generator = np.random.RandomState(seed)
        most_rows = int((stops - firsts).sum())
        buffer = np.empty((most_rows, 3), np.int64)
        targets = _draw_targets(generator, most_rows + len(firsts), max_tokens, short_seq_prob)
        passes, total = [], 0
        while total < (num_samples or 1):
            made, used = group_sentences(dataset.lengths, firsts, stops, min_sentences, targets, buffer)
            passes.append(buffer[:made].astype(np.uint32 if len(dataset) < 2**32 else np.int64))
            total += made
            fresh = _draw_targets(generator, used, max_tokens, short_seq_prob)
            targets = np.concatenate([targets[used:], fresh])
        rows = np.concatenate(passes)
        shuffle_rows(rows, seed + 1)
        return [rows]

    key = {
        "documents": documents,
        "num_samples": num_samples,
        "max_tokens": max_tokens,
        "min_sentences": min_sentences,
        "short_seq_prob": short_seq_prob,
        "seed": seed,
    }
    return dataset.cached(build, ["rows"], "sentences", key, cache_dir)


def _draw_targets(
    generator: np.random.RandomState, count: int, max_tokens: int, short_seq_prob: float
) -> np.ndarray:
    """Returns target lengths: `max_tokens`, or with the probability `short_seq_prob` a random shorter one."""
    if short_seq_prob == 0:
        return np.full(count, max_tokens, np.uint32)
    one_in = np.uint32(min(1 / short_seq_prob + 0.5, 2**32 - 1))
    draws = generator.randint(0, 2**32, count, dtype=np.uint32)
    return np.where(draws % one_in == 0, 2 + draws % (max_tokens - 1), max_tokens).astype(np.uint32)


def has_long_sentence(dataset: IndexedDataset, bounds: np.ndarray) -> np.ndarray:
    """Returns for each of these documents whether Megatron skips it because a sentence is too long."""
    long_sentences = bounds[0] + np.flatnonzero(dataset.lengths[bounds[0] : bounds[-1]] > LONGEST_SENTENCE)
    found = np.zeros(len(bounds) - 1, bool)
    found[np.searchsorted(bounds[1:], long_sentences, side="right")] = True
    return found & (np.diff(bounds) > 1)


def _usable_documents(
    dataset: IndexedDataset, bounds: np.ndarray, min_sentences: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first sentence and the stop of each document that gives samples, and raises if none does."""
    firsts, stops = bounds[:-1], bounds[1:]
    usable = stops - firsts >= min_sentences
    usable[usable] = dataset.ends(stops[usable] - 1) > dataset.starts(firsts[usable])
    num_short = int((~usable).sum())
    usable &= ~has_long_sentence(dataset, bounds)
    if not usable.any():
        short = "have fewer than two sentences" if min_sentences > 1 else "are empty"
        raise DataError(
            f"{dataset.prefix}: none of this split's {len(usable):,} documents gives a sample: {num_short:,} {short}, "
            f"and {len(usable) - num_short:,} have a sentence of more than {LONGEST_SENTENCE} tokens. "
            "Give that part a larger weight in `split`."
        )
    return firsts[usable], stops[usable]
