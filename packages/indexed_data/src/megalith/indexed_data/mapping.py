"""Groups consecutive sentences into the samples of BERT and T5, exactly as Megatron does."""

import logging

import numpy as np

from .cache import CachedArrays, cached
from .dataset import IndexedDataset
from .errors import DataError
from .files import StrPath
from .splits import check_split
from .token_ids import STARTUP_TOKENS, check_ids

logger = logging.getLogger(__name__)

_LONGEST_SENTENCE = 512  # Megatron's limit, whatever the sequence length.
_SPLIT_SENTENCES = (
    "Run `megalith preprocess` with --split-sentences and use the prefix that ends in _sentence"
)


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
    """Checks the documents, and gives "rows": (first sentence, stop, target length) for each sample."""
    check_split(dataset, documents, dataset.num_documents, "documents")
    bounds = np.array(dataset.document_index[documents.start : documents.stop + 1])
    firsts, stops = _usable_documents(dataset, bounds, min_sentences, max_tokens)
    check_ids(dataset, dataset.token_range(range(bounds[0], bounds[-1])), vocab_size, STARTUP_TOKENS)
    seed = int(seed) % 2**32

    def build() -> list[np.ndarray]:
        from .kernels.indices import group_sentences, shuffle_rows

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
        "data": dataset.fingerprint,
        "documents": documents,
        "num_samples": num_samples,
        "max_tokens": max_tokens,
        "min_sentences": min_sentences,
        "short_seq_prob": short_seq_prob,
        "seed": seed,
    }
    label = f"{dataset.prefix.name}-sentences"
    return cached(build, ["rows"], label=label, key=key, cache_dir=cache_dir, beside=dataset.prefix.parent)


def _draw_targets(
    generator: np.random.RandomState, count: int, max_tokens: int, short_seq_prob: float
) -> np.ndarray:
    if short_seq_prob == 0:
        return np.full(count, max_tokens, np.uint32)
    one_in = np.uint32(min(1 / short_seq_prob + 0.5, 2**32 - 1))
    draws = generator.randint(0, 2**32, count, dtype=np.uint32)
    return np.where(draws % one_in == 0, 2 + draws % (max_tokens - 1), max_tokens).astype(np.uint32)


def _usable_documents(
    dataset: IndexedDataset, bounds: np.ndarray, min_sentences: int, max_tokens: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first sentence and the stop of each document that gives samples. Reports what is left out."""
    firsts, stops = bounds[:-1], bounds[1:]
    counts = stops - firsts
    lengths = dataset.lengths[bounds[0] : bounds[-1]]
    usable = counts >= min_sentences
    usable[usable] = dataset.ends(stops[usable] - 1) > dataset.starts(firsts[usable])
    num_short = int((~usable).sum())
    long_sentences = bounds[0] + np.flatnonzero(lengths > _LONGEST_SENTENCE)
    with_long = np.searchsorted(stops, long_sentences, side="right")
    usable[with_long[counts[with_long] > 1]] = False
    num_skipped = int((~usable).sum())

    if min_sentences > 1 and counts.max() == 1 and len(dataset) <= dataset.num_documents:
        raise DataError(
            f"{dataset.prefix} has one sequence per document, but the binary head needs documents split "
            f"into sentences. {_SPLIT_SENTENCES}, or turn the binary head off."
        )
    if num_skipped > len(counts) / 2:
        short = "have fewer than two sentences" if min_sentences > 1 else "are empty"
        fix = "Keep each document's sentences together"
        fix += ", or turn the binary head off" if min_sentences > 1 else ""
        if num_skipped > 2 * num_short:
            fix = "Split the text into shorter sentences"
        report = (
            f"{dataset.prefix}: {num_skipped:,} of this split's {len(counts):,} documents give no samples: "
            f"{num_short:,} {short}, and {num_skipped - num_short:,} have a sentence of more than "
            f"{_LONGEST_SENTENCE} tokens. {fix}."
        )
        if not usable.any():
            raise DataError(f"{report} If the split is small, give it a larger weight.")
        logger.warning(report)

    unsplit = dataset.lengths[firsts[usable & (counts == 1)]]
    lost = np.maximum(unsplit - max_tokens, 0).sum() / lengths.sum()
    if lost > 0.5:
        logger.warning(
            f"{dataset.prefix}: a document that is one sequence gives one sample of at most {max_tokens} "
            f"tokens, so {lost:.0%} of this split goes unused. {_SPLIT_SENTENCES}."
        )
    return firsts[usable], stops[usable]
