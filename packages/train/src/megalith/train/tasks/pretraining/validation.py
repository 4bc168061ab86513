"""Builds the validation and test sets of a pretraining run."""

import numpy as np

from megalith.indexed_data import Blend, Concatenation, SampleSource, blend_requests
from megalith.train.interfaces.data import Portion, digest_of
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.migrations.resuming import keeps_unweighted_digest
from megalith.train.tasks.pretraining.corpora import Corpora
from megalith.train.tasks.pretraining.overlap import check_held_out
from megalith.train.tasks.pretraining.samples import SampleBuilder


def build_evaluation(corpora: Corpora, builder: SampleBuilder, part: Part) -> Evaluation:
    """Returns the evaluation of a part: one pass over its datasets or, if it is limited, a blend of them."""
    if part in corpora.separate_parts:
        check_held_out(corpora, part)
    datasets, weights = corpora.datasets[part], corpora.weights[part]
    settings, batch_size = corpora.config.validation, corpora.config.batch.global_size
    assert batch_size is not None
    source: SampleSource = Concatenation([builder.build(dataset, part) for dataset in datasets])
    count = settings.count(part, len(source), batch_size, settings.drop_last)
    is_blended = len(datasets) > 1 and count <= len(source) - batch_size
    if is_blended:
        requests = blend_requests(weights, count)
        sources = [
            builder.build(dataset, part, size) for dataset, size in zip(datasets, requests, strict=True)
        ]
        source = Blend(sources, weights, sum(requests), cache_dir=corpora.data.cache_dir)
    return Evaluation(source, indices=np.arange(count), digest=_digest(corpora, builder, part, is_blended))


def _digest(corpora: Corpora, builder: SampleBuilder, part: Part, is_blended: bool) -> str:
    """Returns a digest of what decides the evaluation's samples. Only scores with equal digests are compared."""
    data, resumed, weights = corpora.data, corpora.resumed, corpora.weights[part]
    ranges = [
        (stored.digest, corpora.range_of(dataset, part))
        for stored, dataset in zip(corpora.stored[part], corpora.datasets[part], strict=True)
    ]
    masking = [] if data.whole_words else ["tokens"]
    digest = digest_of(ranges, data.seq_length, builder.mask_probability(part), *masking)
    field = "validation_weights" if "validation" in corpora.separate_parts else "weights"
    if not is_blended or (resumed and keeps_unweighted_digest(resumed, digest, field, getattr(data, field))):
        return digest
    return digest_of(digest, [f"{weight / sum(weights):.6g}" for weight in weights])


def portions(corpora: Corpora, builder: SampleBuilder, part: Part, evaluation: Evaluation) -> list[Portion]:
    """Returns what each dataset gives to the evaluation, for `check`."""
    lengths = [len(builder.build(dataset, part)) for dataset in corpora.datasets[part]]
    if isinstance(evaluation.source, Blend):
        return corpora.portions(part, lengths, corpora.weights[part])
    ends = np.minimum(np.cumsum([0, *lengths]), len(evaluation.indices))
    return corpora.portions(part, lengths, np.diff(ends).tolist())
