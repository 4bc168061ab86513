import dataclasses
import pickle
import random
from collections import Counter

import numpy as np
import pytest

from megalith.indexed_data import BertSamples, DataError, IndexedDataset
from megalith.indexed_data.kernels.indices import shuffle_rows
from tests.indexed_data.samples import (
    CLS,
    MASK,
    PAD,
    SENTENCES,
    SEP,
    VOCABULARY,
    everything,
    plain_spans,
    write,
)
from tests.support import golden


@pytest.fixture
def build(tmp_path):
    def build(dataset=None, documents=None, **options):
        dataset = IndexedDataset(SENTENCES) if dataset is None else dataset
        documents = range(dataset.num_documents) if documents is None else documents
        defaults = {"num_samples": None, "seq_length": 64, "vocabulary": VOCABULARY, "seed": 1}
        return BertSamples(dataset, documents, cache_dir=tmp_path / "cache", **defaults | options)

    return build


def unmasked(batch):
    return np.where(batch["labels"] >= 0, batch["labels"], batch["tokens"])


@pytest.mark.parametrize("case", golden("bert_samples.json")["cases"])
def test_the_mapping_is_nemos(case, build):
    samples = build(**{name: value for name, value in case.items() if name not in ("mapping", "samples")})
    assert samples.mapping.tolist() == case["mapping"]
    # The random draws are our own, but they do not decide a sample's length.
    lengths = samples.batch(np.array([sample["index"] for sample in case["samples"]]))["lengths"]
    assert lengths.tolist() == [sum(sample["padding_mask"]) for sample in case["samples"]]


def test_the_shuffle_follows_mt19937_64_beyond_its_first_block():
    # The C++ standard fixes the 10,000th output for the seed 5489. Replaying the swaps recovers the draws.
    count, place = 10_997, 997
    rows = np.repeat(np.arange(count, dtype=np.uint32)[:, None], 3, axis=1)
    shuffle_rows(rows, 5489)
    final, current, draws = rows[:, 0].tolist(), list(range(count)), []
    where = list(range(count))
    for row in range(count - 1, place - 1, -1):
        other = where[final[row]]
        draws.append(other)
        current[other] = current[row]
        where[current[row]] = other
    assert draws[9999] == 9981545732273789042 % (place + 1)


def test_one_pass_covers_each_sentence_of_the_split_once(build):
    bounds = IndexedDataset(SENTENCES).document_index
    rows = build(documents=range(3, 9), binary_head=False).mapping
    assert sorted(i for first, stop, _ in rows for i in range(first, stop)) == [*range(bounds[3], bounds[9])]


def test_a_pair_is_two_stretches_of_its_sentences_in_the_labelled_order(build, tmp_path):
    # Ids count up through the document, so each token shows where it came from.
    dataset = write(tmp_path / "counting", [np.arange(10, 90).reshape(16, 5)])
    samples = build(dataset, num_samples=2000, seq_length=20, short_seq_prob=0.3)
    batch, first_cut, last_cut, splits = everything(samples), 0, 0, Counter()
    for row, text in enumerate(unmasked(batch).tolist()):
        first, stop, target = samples.mapping[row].tolist()
        length, middle = batch["lengths"][row], text.index(SEP)
        a, b = text[1:middle], text[middle + 1 : length - 1]
        assert text == [CLS, *a, SEP, *b, SEP] + [PAD] * (20 - length)
        assert batch["token_types"][row].tolist() == [0] * (len(a) + 2) + [1] * (len(b) + 1) + [0] * (
            20 - length
        )
        assert len(a) + len(b) == min(target, 5 * (stop - first))
        assert batch["sentence_labels"][row] == (a > b)
        early, late = sorted([a, b])
        assert 10 + 5 * first <= early[0] <= early[-1] < late[0] <= late[-1] < 10 + 5 * stop
        assert set(np.diff(a)) | set(np.diff(b)) <= {1}
        first_cut += early[0] - (10 + 5 * first)
        last_cut += 9 + 5 * stop - late[-1]
        if stop - first == 4 and target == 17:
            splits[(early[-1] - 10) // 5 - first] += 1
    assert batch["sentence_labels"].mean() == pytest.approx(0.5, abs=0.04)
    assert first_cut == pytest.approx(last_cut, rel=0.15)
    assert [splits[k] / splits.total() for k in range(3)] == pytest.approx([1 / 3] * 3, abs=0.05)


def test_without_the_binary_head_there_is_one_part(build):
    batch = everything(build(binary_head=False))
    assert "sentence_labels" not in batch
    assert not batch["token_types"].any()
    assert ((unmasked(batch) == SEP).sum(axis=1) == 1).all()


def test_masking_has_the_distribution_of_a_plain_loop(build):
    samples, generator = build(num_samples=6000), random.Random(0)
    batch = everything(samples)
    ours, theirs = batch["labels"] >= 0, np.zeros_like(batch["labels"], dtype=bool)
    for row, text in enumerate(unmasked(batch).tolist()):
        text, target = text[: batch["lengths"][row]], samples.mapping[row, 2]
        for span in plain_spans(
            text, target, generator, lambda: generator.choices([1, 2, 3], [6, 3, 2])[0], skipped=(CLS, SEP)
        ):
            theirs[row, span] = True

    def run_lengths(masked):
        edges = np.flatnonzero(np.diff(masked, prepend=False, append=False))
        return np.bincount(edges[1::2] - edges[::2], minlength=9)[:9] / len(masked)

    assert ours.sum() == pytest.approx(theirs.sum(), rel=0.003)
    assert run_lengths(ours) == pytest.approx(run_lengths(theirs), abs=0.04)
    assert ours.mean(axis=0) == pytest.approx(theirs.mean(axis=0), abs=0.025)

    shown, labels = batch["tokens"][ours], batch["labels"][ours]
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == labels).mean() == pytest.approx(0.1, abs=0.01)
    assert set(shown) == set(range(VOCABULARY.size))
    assert not {PAD, CLS, SEP} & set(labels)


def test_words_are_masked_whole_when_their_starts_are_known(build):
    def torn_words(vocabulary):
        batch = everything(build(num_samples=200, binary_head=False, vocabulary=vocabulary))
        continues = ~np.array(VOCABULARY.word_starts)[unmasked(batch)]
        return (continues[:, 2:] & np.diff(batch["labels"] >= 0)[:, 1:]).sum()

    assert torn_words(VOCABULARY) == 0
    assert torn_words(dataclasses.replace(VOCABULARY, word_starts=None)) > 0


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 9), ({"masked_lm_prob": 0.4}, 24), ({"masked_lm_prob": 0}, 0), ({"max_predictions": 4}, 4)],
)
def test_the_number_of_masks(options, most, build):
    assert (everything(build(**options))["labels"] >= 0).sum(axis=1).max() == most


def test_the_seed_changes_the_masks_of_the_same_text(build, tmp_path):
    dataset = write(tmp_path / "one", [[range(30, 70)]])
    first, second = (everything(build(dataset, binary_head=False, short_seq_prob=0, seed=s)) for s in (1, 2))
    assert (unmasked(first) == unmasked(second)).all()
    assert (first["labels"] != second["labels"]).any()


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        ([[[5, 6]], [[7]]], {}, "--split-sentences"),
        ([[[5], [6]], [[7]]], {"documents": range(1, 2)}, "1 have fewer than two sentences"),
        ([[[5] * 513, [6]], [[5] * 500] * 10], {"documents": range(1)}, "1 have a sentence of more than 512"),
        ([[[]], []], {"binary_head": False}, "2 are empty"),
        ([[[5], [6]]], {"documents": range(1, 1)}, "larger weight"),
        ([[[5], [6]]], {"documents": range(2)}, "not a consecutive part"),
        ([[[5], [], [6, 90]]], {}, r"bad\.bin: sequence 2, position 1 has the token id 90"),
        ([[[5], [6]]], {"vocabulary": dataclasses.replace(VOCABULARY, mask_id=None)}, r"no \[MASK\]"),
        ([[[5], [6]]], {"seq_length": 4}, "at least 5"),
        ([[[5], [6]]], {"short_seq_prob": 10}, "from 0 to 1"),
    ],
)
def test_unusable_input_is_refused_at_once(documents, options, message, build, tmp_path):
    with pytest.raises(DataError, match=message):
        build(write(tmp_path / "bad", documents), num_samples=10**9, **options)


def test_a_vocabulary_must_hold_its_own_ids():
    with pytest.raises(DataError, match="id 90 is outside"):
        dataclasses.replace(VOCABULARY, sentinel_ids=[90])
    with pytest.raises(DataError, match="2 entries for 90 tokens"):
        dataclasses.replace(VOCABULARY, word_starts=[True, False])


@pytest.mark.parametrize(
    ("sentence_lengths", "binary_head", "most_lost"),
    [
        ([[610], [3], [122]], False, 0),  # Whole documents.
        ([[513, 4], [8, 8]], False, 0.02),  # Megatron skips a document with so long a sentence.
        ([[513, 4], [8, 8]], True, 0.1),
        ([[20], [21], [22], [4, 4]], True, 0),  # And one that makes no pair.
    ],
)
def test_text_that_megatron_would_leave_out_is_used(
    build, tmp_path, sentence_lengths, binary_head, most_lost
):
    documents = [[[5] * length for length in lengths] for lengths in sentence_lengths]
    samples = build(write(tmp_path / "data", documents), binary_head=binary_head, short_seq_prob=0)
    samples = pickle.loads(pickle.dumps(samples))
    seen = (unmasked(samples.batch(np.arange(len(samples)))) == 5).sum()
    total = sum(map(sum, sentence_lengths))
    assert (1 - most_lost) * total <= seen <= total
