import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalith.indexed_data import (
    Blend,
    Concatenation,
    DataError,
    Mixture,
    blend_requests,
    split_ranges,
    temperature_probabilities,
)
from megalith.indexed_data.samples.splits import normalised
from tests.indexed_data.samples import as_lists, everything
from tests.support import golden


class Numbered:
    """A source whose samples say where they came from."""

    pad_id = 7

    def __init__(self, number, length, width=1):
        self.number, self.length, self.width = number, length, width

    def __len__(self):
        return self.length

    def batch(self, indices):
        assert (indices < self.length).all()
        tokens = np.full((len(indices), self.width), self.number)
        return {"tokens": tokens, "labels": tokens, "items": indices}


def numbered(lengths):
    return [Numbered(number, length) for number, length in enumerate(lengths)]


def origins(source):
    batch = everything(source)
    return np.column_stack([batch["tokens"], batch["items"]]).tolist()


def test_splits_are_megatrons():
    for case in golden("splits.json"):
        train, validation, test = split_ranges(case["split"], case["size"])
        assert [train.start, validation.start, test.start, test.stop] == case["megatron_2_6"], case


@given(weights=st.lists(st.integers(0, 9), min_size=1, max_size=3).filter(any), count=st.integers(0, 30))
def test_splits_partition_the_data_and_respect_zero_weights(weights, count):
    parts = split_ranges(weights, count)
    assert [unit for part in parts for unit in part] == list(range(count))
    assert not any(part for part, weight in zip(parts, [*weights, 0, 0], strict=False) if not weight)


@pytest.mark.parametrize("weights", ["", "a,b", "1,2,3,4", "0,0,0", "9,-1", "nan,1", "90;10"])
def test_bad_splits_are_refused(weights):
    with pytest.raises(DataError, match="split"):
        split_ranges(weights, 10)


@pytest.mark.parametrize("case", golden("blending.json"))
def test_blends_are_megatrons(case, tmp_path):
    requests = blend_requests(case["weights"], case["size"])
    assert requests == case["nemo_samples_requested_per_dataset"]
    found = origins(Blend(numbered(requests), case["weights"], case["size"], cache_dir=tmp_path))
    if 0 in case["weights"]:  # Megatron lets a corpus of weight 0 win ties; we leave it out.
        assert found == [[source, item] for item in range(6) for source in (0, 2)]
    else:
        assert found == np.column_stack([case["dataset_index"], case["dataset_sample_index"]]).tolist()


def test_a_blend_starts_a_short_source_again(tmp_path):
    found = origins(Blend(numbered([2, 3]), [1, 1], 6, cache_dir=tmp_path))
    assert found == [[0, 0], [1, 0], [0, 1], [1, 1], [0, 0], [1, 2]]


@pytest.mark.parametrize("case", golden("concat.json"))
def test_mixtures_are_nemos(case):
    chances = case["probabilities"] or temperature_probabilities(case["lengths"], case["temperature"])
    assert origins(Mixture(numbered(case["lengths"]), chances, seed=case["seed"])) == case["indices"]
    assert origins(Mixture(numbered(case["lengths"]), chances, seed=0)) != case["indices"]


def test_a_zero_probability_leaves_a_source_out():
    assert sorted(origins(Mixture(numbered([5, 2]), [0, 1], seed=0))) == [[1, 0], [1, 1]]


def test_a_concatenation_takes_the_first_samples_of_each():
    assert origins(Concatenation(numbered([3, 2, 2]), [2, 0, 1])) == [[0, 0], [0, 1], [2, 0]]


def test_rows_of_unequal_width_are_padded():
    batch = Concatenation([Numbered(1, 1, width=1), Numbered(2, 1, width=2)]).batch(np.array([1, 0]))
    assert as_lists(batch) == {"tokens": [[2, 2], [1, 7]], "labels": [[2, 2], [1, -1]], "items": [0, 0]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Blend(numbered([1, 1]), [1], 4), "one for each"),
        (lambda: Blend(numbered([1, 0]), [1, 1], 4), "Dataset 2 of 2 has no samples"),
        (lambda: blend_requests([1, -1], 4), "negative"),
        (lambda: Concatenation(numbered([1]), [2]), "Cannot take"),
        (lambda: Mixture(numbered([9, 9]), [1, 1e-12], seed=0), "Raise its entry in `probabilities`"),
        (lambda: temperature_probabilities([1, 2], 0), "above 0"),
    ],
)
def test_bad_combinations_are_refused(make, message):
    with pytest.raises(DataError, match=message):
        make()


@pytest.mark.parametrize("kind", ["equal", "alike", "uneven"])
def test_a_blend_of_many_sources_has_the_order_of_the_plain_rule(tmp_path, kind):
    rng = np.random.default_rng(0)
    weights = {"equal": np.ones(600), "alike": rng.uniform(1, 1.1, 600), "uneven": rng.pareto(1, 600) + 1e-3}[
        kind
    ]
    shares, taken, expected = np.array(normalised(weights.tolist(), "weights")), np.zeros(600), []
    for position in range(5000):
        expected.append(int(np.argmax(shares * max(position, 1) - taken)))
        taken[expected[-1]] += 1
    blend = Blend([range(9)] * 600, weights.tolist(), 5000, cache_dir=tmp_path)
    assert blend.locate(np.arange(5000))[0].tolist() == expected
