"""Generation and the scoring of continuations on a run's own layout, beside one process."""

import pytest

from megalith.models import log_likelihoods
from megalith.train.engine.engine import Engine
from megalith.train.engine.evaluation import Evaluator
from tests.models.test_generation import related_prompts, shrink_sizes
from tests.train.probes import probe

RELATIVE = "model.positions=relative model.max_positions=512"


def decode_and_score(job, world):
    """Rows are refilled, prefixes are shared, and the replicas' shares end at different times."""
    engine, prompts = Engine(job, world), related_prompts(9)
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink_sizes(monkeypatch)
        monkeypatch.setattr("megalith.train.engine.evaluation._MOST_ROWS", 1)
        written = Evaluator(job, engine, world).generate(
            prompts, eos_id=range(0, 80, 4), max_new_tokens=5, batch_size=2
        )
        with engine.model.whole() as model:
            scores = log_likelihoods(
                model, [(prompt, [last, 3]) for prompt in prompts[:4] for last in (1, 2)]
            )
    return written, [score.log_prob for score in scores]


@pytest.mark.parametrize(
    ("kind", "layout", "settings"),
    [
        pytest.param(
            "gpt", "4 tensor=2 sequence=true pipeline=2", "model.positions=alibi", marks=pytest.mark.slow
        ),
        ("gpt", "2 pipeline=2", "model.positions=alibi"),
        ("moe", "2 expert=2 sharding=full", "model.positions=rotary model.window=4 model.num_kv_heads=2"),
        pytest.param(
            "gpt", "4 context=2 sharding=gradients", "model.positions=alibi", marks=pytest.mark.slow
        ),
        pytest.param("moe", "4 context=2 tensor=2", "model.positions=rotary", marks=pytest.mark.slow),
        pytest.param("t5", "4 tensor=2 pipeline=2", RELATIVE, marks=pytest.mark.slow),
        pytest.param("t5", "4 context=2 sharding=full", RELATIVE, marks=pytest.mark.slow),
    ],
)
def test_every_rank_gets_what_one_process_gets(configs, kind, layout, settings):
    settings = [*settings.split(), "model.tie_embeddings=false", "model.init_std=0.4"]
    ((written, scores),) = probe(decode_and_score, configs[kind], "1", *settings)
    assert len(set(map(len, written))) > 1, "the rows must end at different steps"
    for own in probe(decode_and_score, configs[kind], layout, *settings):
        assert own == (written, pytest.approx(scores, abs=1e-4))
