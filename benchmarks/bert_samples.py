"""How many masked BERT samples one core builds in a second, from a synthetic corpus."""

import tempfile
import time
from pathlib import Path

import click
import numpy as np

from megalith.indexed_data import BertSamples, IndexedDataset, IndexedDatasetWriter, Vocabulary

VOCAB_SIZE = 30522
DOCUMENTS = 2000
SENTENCES_PER_DOCUMENT = 200


def write_corpus(prefix: Path, generator: np.random.Generator) -> IndexedDataset:
    lengths = generator.integers(5, 50, DOCUMENTS * SENTENCES_PER_DOCUMENT)
    tokens = generator.integers(1000, VOCAB_SIZE, lengths.sum(), dtype=np.uint16)
    with IndexedDatasetWriter(prefix, vocab_size=VOCAB_SIZE) as writer:
        writer.add_documents(tokens, lengths, np.full(DOCUMENTS, SENTENCES_PER_DOCUMENT))
    return IndexedDataset(prefix)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--samples", default=50_000)
@click.option("--seq-length", default=512)
@click.option("--batch-size", default=32)
def main(samples: int, seq_length: int, batch_size: int) -> None:
    generator = np.random.default_rng(0)
    word_starts = generator.random(VOCAB_SIZE) > 0.15
    vocabulary = Vocabulary(
        VOCAB_SIZE, pad_id=0, cls_id=101, sep_id=102, mask_id=103, word_starts=word_starts
    )
    with tempfile.TemporaryDirectory() as folder:
        source = BertSamples(
            write_corpus(Path(folder) / "corpus", generator),
            range(DOCUMENTS),
            num_samples=samples,
            seq_length=seq_length,
            vocabulary=vocabulary,
            short_seq_prob=0,
            seed=1234,
        )
        source.batch(np.arange(1))  # Compiles the loops, or loads them.
        start, tokens = time.perf_counter(), 0
        for first in range(0, samples, batch_size):
            tokens += source.batch(np.arange(first, min(first + batch_size, samples)))["lengths"].sum()
        seconds = time.perf_counter() - start
    print(f"{samples / seconds:,.0f} samples/s on one core")
    print(
        f"sequence length {seq_length}, {tokens / samples:.0f} real tokens a sample, batches of {batch_size}"
    )


if __name__ == "__main__":
    main()
