import dataclasses
import random

import numpy as np
import pytest

from megalith.indexed_data import DataError, IndexedDataset, SpanCorruptionSamples
from tests.indexed_data.samples import CLS, PAD, SENTENCES, SEP, VOCABULARY, everything, plain_spans, write
from tests.support import golden

GOLDEN = golden("t5_span_samples.json")


@pytest.fixture
def build(tmp_path):
    def build(dataset=None, **options):
        dataset = IndexedDataset(SENTENCES) if dataset is None else dataset
        defaults = {"num_samples": 30, "seq_length": 64, "decoder_length": 32, "vocabulary": VOCABULARY}
        options = defaults | {"start_id": CLS, "seed": 1234, "cache_dir": tmp_path / "cache"} | options
        return SpanCorruptionSamples(dataset, range(dataset.num_documents), **options)

    return build


def restore(tokens, labels):
    """The text with its spans put back, and the spans."""
    spans = {}
    for token in labels[: labels.index(SEP)]:
        if token in VOCABULARY.sentinel_ids:
            span = spans[token] = []
        else:
            span.append(token)
    assert list(spans) == [t for t in tokens if t in spans] == list(VOCABULARY.sentinel_ids[: len(spans)])
    return [t for token in tokens if token != PAD for t in spans.get(token, [token])], list(spans.values())


def restore_all(batch):
    return list(map(restore, batch["tokens"].tolist(), batch["labels"].tolist()))


def test_the_mapping_and_the_texts_are_nemos(build):
    samples = build()
    assert samples.mapping.tolist() == GOLDEN["mapping"]
    batch = samples.batch(np.array([sample["index"] for sample in GOLDEN["samples"]]))
    expected = [restore(sample["text_enc"], sample["labels"])[0] for sample in GOLDEN["samples"]]
    assert [text for text, _ in restore_all(batch)] == expected
    assert batch["lengths"].tolist() == (batch["tokens"] != PAD).sum(axis=1).tolist()
    for decoder, labels in zip(batch["decoder_tokens"].tolist(), batch["labels"].tolist(), strict=True):
        end = labels.index(SEP)
        assert decoder == [CLS, *labels[:end]] + [PAD] * (31 - end)
        assert labels[end + 1 :] == [-1] * (31 - end)


def test_spans_have_the_distribution_of_a_plain_loop(build):
    generator = random.Random(0)

    def draw_words():
        return next((n for n in range(1, 10) if generator.random() < 0.2), 10)

    restored = restore_all(everything(build(num_samples=5000, masked_lm_prob=0.3, decoder_length=64)))
    ours = [len(span) for _, spans in restored for span in spans]
    theirs = [len(span) for text, _ in restored for span in plain_spans(text, 62, generator, draw_words, 0.3)]
    assert sum(ours) == pytest.approx(sum(theirs), rel=0.003)
    assert np.bincount(ours, minlength=19) / len(ours) == pytest.approx(
        np.bincount(theirs, minlength=19) / len(theirs), abs=0.015
    )


def test_short_samples_are_optional(build):
    assert build(short_seq_prob=0.5).mapping[:, 2].min() < build().mapping[:, 2].min() == 62


@pytest.mark.parametrize(("decoder_length", "sentinels"), [(13, 20), (32, 3)])
def test_the_tightest_settings_never_overflow(decoder_length, sentinels, build, tmp_path):
    text = (list(range(21, 69)) * 2)[:62]
    vocabulary = dataclasses.replace(VOCABULARY, sentinel_ids=range(70, 70 + sentinels))
    dataset = write(tmp_path / "documents", [[text]])
    samples = build(dataset, num_samples=500, decoder_length=decoder_length, vocabulary=vocabulary)
    for restored, spans in restore_all(everything(samples)):
        assert restored == text
        assert 1 <= len(spans) <= sentinels


def test_settings_that_would_overflow_are_refused(build):
    with pytest.raises(DataError, match="decoder length of at least 13, not 12"):
        build(decoder_length=12)
    with pytest.raises(DataError, match="about 3 sentinel tokens"):
        build(vocabulary=dataclasses.replace(VOCABULARY, sentinel_ids=()))
