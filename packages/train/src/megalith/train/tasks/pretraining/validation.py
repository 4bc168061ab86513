"""Builds the validation and test sets of a pretraining run."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from megalith.indexed_data import Blend, Concatenation, SampleSource, blend_requests, build_each
from megalith.train.interfaces.data import Portion, digest_of
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.migrations.resuming import keeps_unweighted_digest
from megalith.train.tasks.pretraining.corpora import Chosen, Corpora
from megalith.train.tasks.pretraining.datasets import merged_by_name
from megalith.train.tasks.pretraining.samples import SampleBuilder


class CorpusEvaluation(Evaluation):
    """Scores one pass over the held-out documents or, if the evaluation is limited, a blend of them.

    Where there are several corpora, each is a subset with a loss of its own.
    """

    def __init__(
        self, corpora: Corpora, builder: SampleBuilder, part: Part, held_out: Sequence[Chosen]
    ) -> None:
        settings, batch_size = corpora.config.validation, corpora.config.batch.global_size
        assert batch_size is not None
        weights = [corpora.weights[part][one.number] for one in held_out]
        whole = build_each([partial(builder.build, one.dataset, one.documents, part) for one in held_out])
        passes = Concatenation(whole)
        count = settings.count(part, len(passes), batch_size, settings.drop_last)
        is_blended = len(held_out) > 1 and count <= len(passes) - batch_size and any(weights)
        scored: Blend | Concatenation = passes
        numbers = np.arange(len(held_out))
        if is_blended:
            requests = blend_requests(weights, count)
            # Up to one pass, a request gives the same samples as none.
            sources = [
                builder.build(one.dataset, one.documents, part, size) if size > len(own) else own
                for one, own, size in zip(held_out, whole, requests, strict=True)
            ]
            scored = Blend(sources, weights, sum(requests), cache_dir=corpora.data.cache_dir)
            numbers = np.flatnonzero(weights)
        owners = numbers[scored.locate(np.arange(count))[0]]
        all_names = corpora.listings[part].corpus_names()
        source, subsets = _by_corpus(scored, passes, owners, [all_names[one.number] for one in held_out])
        digest = _digest(corpora, builder, part, held_out, weights if is_blended else None)
        super().__init__(source, indices=np.arange(count), digest=digest)
        self.subsets = subsets
        shares = weights if is_blended else np.bincount(owners, minlength=len(held_out)).tolist()
        self.portions: list[Portion] = merged_by_name(
            corpora.portions(part, held_out, passes.lengths, shares)
        )
        """What each corpus gives to the evaluation, for `check`."""


def _by_corpus(
    scored: SampleSource, passes: Concatenation, owners: np.ndarray, names: Sequence[str]
) -> tuple[SampleSource, dict[str, np.ndarray]]:
    """Returns a source that starts with the scored samples, and the indices of each corpus's samples in it.

    `owners` has the dataset of each scored sample, and `names` the corpus of each dataset. A corpus that a limited
    evaluation does not reach gets some further samples, which count only toward its own loss.
    """
    corpora = {name: number for number, name in enumerate(dict.fromkeys(names))}
    if len(corpora) == 1:
        return scored, {}
    of_samples = np.array([corpora[name] for name in names])[owners]
    bounds = np.cumsum(np.bincount(of_samples, minlength=len(corpora)))
    subsets = dict(zip(corpora, np.split(np.argsort(of_samples, kind="stable"), bounds[:-1]), strict=True))
    start = len(scored)
    for name, length in zip(names, passes.lengths, strict=True):
        if not len(subsets[name]):
            subsets[name] = start + np.arange(min(length, max(1, len(owners) // len(corpora))))
        start += length
    return Concatenation([scored, passes]), subsets


def _digest(
    corpora: Corpora,
    builder: SampleBuilder,
    part: Part,
    held_out: Sequence[Chosen],
    weights: list[float] | None,
) -> str:
    """Returns a digest of what decides the evaluation's samples. Only scores with equal digests are compared."""
    data, resumed, stored = corpora.data, corpora.resumed, corpora.listings[part].datasets
    ranges = [
        ((one.dataset if one.left_out else stored[one.number]).digest, one.documents) for one in held_out
    ]
    options = ["tokens"] * (not data.whole_words) + ([data.fim.model_dump_json()] if data.fim else [])
    digest = digest_of(ranges, data.seq_length, builder.mask_probability(part), *options)
    field = "validation_weights" if "validation" in corpora.separate_parts else "weights"
    if not weights or (resumed and keeps_unweighted_digest(resumed, digest, field, getattr(data, field))):
        return digest
    return digest_of(digest, [f"{weight / sum(weights):.6g}" for weight in weights])
