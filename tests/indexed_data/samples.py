"""Datasets and a vocabulary that several test files use."""

import numpy as np

from megalith.indexed_data import IndexedDataset, IndexedDatasetWriter, Vocabulary
from tests.support import FIXTURES

SENTENCES = FIXTURES / "indexed" / "wordpiece_text_sentence"
DOCUMENTS = FIXTURES / "indexed" / "gpt2_text_document"
VOCAB_FILE = FIXTURES / "text" / "wordpiece_vocab.txt"
PIECES = VOCAB_FILE.read_text(encoding="utf-8").split()
PAD, CLS, SEP, MASK = 0, 2, 3, 4
VOCABULARY = Vocabulary(
    size=90,
    pad_id=PAD,
    cls_id=CLS,
    sep_id=SEP,
    mask_id=MASK,
    eos_id=SEP,
    sentinel_ids=range(70, 90),
    word_starts=[not piece.startswith("##") for piece in PIECES] + [True] * 20,
)


def write(prefix, documents, **options):
    with IndexedDatasetWriter(prefix, **options) as writer:
        for document in documents:
            writer.add_document(document)
    return IndexedDataset(prefix)


def everything(source):
    return source.batch(np.arange(len(source)))


def as_lists(batch):
    return {name: values.tolist() for name, values in batch.items()}


def plain_spans(text, target, generator, draw_words, probability=0.15, skipped=()):
    """NeMo's whole-word masking as a plain loop: the positions of each masked span."""
    words = []
    for place, token in enumerate(text):
        if token in skipped:
            continue
        if words and not VOCABULARY.word_starts[token]:
            words[-1].append(place)
        else:
            words.append([place])
    budget = min(probability * target, max(1, round(probability * len(text))))
    masked, spans = set(), []
    for word in generator.sample(range(len(words)), len(words)):
        if len(masked) + 1 > budget:
            break
        n = draw_words()
        for size in [n, *range(n - 2, 0, -1)]:
            span = [place for pieces in words[word : word + size] for place in pieces]
            if len(masked) + len(span) <= budget:
                if masked.isdisjoint(span):
                    masked.update(span)
                    spans.append(span)
                break
    return spans
