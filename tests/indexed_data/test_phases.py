"""A blend in phases gives each corpus's samples in turn, whatever the weights do."""

import pickle
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalith.indexed_data import Blend, BlendPhase, BlendPlan, DataError, Sampler, blend_requests

SIZES = {0: 40, 1: 55, 2: 3}


class Passes:
    """Whole passes over a corpus. A sample is its corpus, its row and the seed that ordered it."""

    def __init__(self, corpus, request, seed):
        passes, rng = -(-request // SIZES[corpus]), np.random.default_rng(seed)
        rows = np.concatenate([rng.permutation(SIZES[corpus]) for _ in range(passes)])
        self._samples = np.array([(corpus, row, seed) for row in rows])

    def __len__(self):
        return len(self._samples)

    def batch(self, indices):
        return {"tokens": self._samples[indices]}


CORPORA = {corpus: partial(Passes, corpus) for corpus in SIZES}
WEIGHTS = st.dictionaries(st.sampled_from([*SIZES]), st.sampled_from([0.01, 1.0, 3.0]), min_size=1)


def drawn(source, start=0):
    return source.batch(np.arange(start, len(source)))["tokens"].tolist()


@pytest.mark.parametrize("order", ["single", "cyclic"])
def test_one_phase_is_megatrons_blend(order, tmp_path):
    requests = blend_requests([3, 1, 2], 100)
    sources = [Passes(corpus, request, 7) for corpus, request in enumerate(requests)]
    blend = Blend(sources, [3, 1, 2], sum(requests), cache_dir=tmp_path)
    indices, _ = Sampler(len(blend), kind=order, seed=7).take(0, 100)
    plan = BlendPlan(
        [BlendPhase({0: 3, 1: 1, 2: 2}, 100, request=100)], seed=7, order=order, cache_dir=tmp_path
    )
    assert drawn(plan.samples(CORPORA)) == blend.batch(indices)["tokens"].tolist()


@given(
    first=st.sampled_from([{0: 1.0}, {1: 3.0, 0: 1.0}]),
    length=st.integers(1, 70),
    later=st.lists(st.builds(BlendPhase, WEIGHTS, st.integers(1, 40), st.none(), st.just(0)), max_size=3),
    order=st.sampled_from(["single", "cyclic"]),
)
def test_no_sample_comes_twice_while_its_corpus_has_unseen_ones(
    tmp_path_factory, first, length, later, order
):
    plan = partial(BlendPlan, seed=7, order=order, cache_dir=tmp_path_factory.getbasetemp() / "phases")
    phases = [BlendPhase(first, length, request=30), *later]
    samples = drawn(pickle.loads(pickle.dumps(plan(phases).samples(CORPORA))))
    assert len(samples) == sum(phase.length for phase in phases)
    assert Counter(plan(phases).counts()) == Counter(corpus for corpus, _, _ in samples)
    for corpus, size in SIZES.items():
        rows = [row for owner, row, _ in samples if owner == corpus]
        for start in range(0, len(rows), size):
            assert len(set(rows[start : start + size])) == len(rows[start : start + size])

    # Neither a later phase nor a longer one changes what came before.
    shorter = [*phases[:-1], phases[-1]._replace(length=phases[-1].length // 2 + 1)]
    assert samples[: sum(phase.length for phase in shorter)] == drawn(plan(shorter).samples(CORPORA))
    # Nor does a phase need the corpora that it leaves out.
    needed = {corpus: CORPORA[corpus] for corpus in phases[-1].weights}
    start = len(samples) - phases[-1].length
    assert drawn(plan(phases).samples(needed), start) == samples[start:]


def test_many_passes_need_few_indices_and_an_absent_corpus_says_so():
    source = BlendPlan([BlendPhase({0: 1}, 5, request=5), BlendPhase({2: 1}, 30_000)], seed=0).samples(
        {2: CORPORA[2]}
    )
    assert 1 < len({seed for _, _, seed in drawn(source, 5)}) < 50
    with pytest.raises(DataError, match="left out now"):
        drawn(source)
