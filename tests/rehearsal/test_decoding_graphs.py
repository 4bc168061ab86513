"""Decoding steps as CUDA graphs, on a CPU whose stand-in graph repeats the recorded operators on the same memory."""

import logging

import pytest
import torch

from megalith.models import complete
from megalith.models.generation import decoders
from megalith.models.ops import decoding
from tests.models import tiny
from tests.models.test_generation import VARIANTS, related_prompts
from tests.train import cuda_graphs


def decode(model, **options):
    """Rows end at different steps, so that graphs have idle rows, and slots change hands between replays."""
    stop = lambda number, tokens: len(tokens) > 2 + 3 * (number % 4)  # noqa: E731
    results = complete(
        model, related_prompts(5), eos_id=None, max_new_tokens=20, batch_size=3, stop=stop, **options
    )
    return [one.tokens for one in results], [value for one in results for value in one.log_probs]


@pytest.fixture
def graphs(monkeypatch):
    """Turns the graphs on, and returns the list of their replays."""
    card = cuda_graphs.install(monkeypatch)
    monkeypatch.setattr(decoding, "has_graphs", lambda _: True)
    monkeypatch.setattr(decoders, "_FEWEST_GRAPH_KEYS", 4)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    replays = []

    class Graph(cuda_graphs.Graph):
        def replay(self):
            replays.append(self)
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: Graph(card))
    return replays


def assert_as_without_graphs(model, **options):
    (tokens, log_probs), expected = decode(model, **options), decode(model, cuda_graphs=False, **options)
    assert tokens == expected[0] and log_probs == pytest.approx(expected[1], abs=1e-4)


@pytest.mark.parametrize(
    ("family", "beams"), [("gpt", 1), ("llama", 2), ("top_k", 1), ("google_t5", 1), ("google_t5", 2)]
)
def test_replayed_steps_give_the_plain_steps_results(graphs, caplog, family, beams):
    assert_as_without_graphs(tiny.model(family, **VARIANTS[family]), beams=beams)
    assert len(graphs) > len(set(graphs)) > 1 and not caplog.records


def test_a_graph_that_has_missed_something_is_found_at_its_first_replay(graphs, caplog):
    """The hook reads the step's tokens behind the graph's back, so a replay has those of the recording."""
    model = tiny.model("gpt")
    model.embedding.register_forward_pre_hook(
        lambda _, given: (torch.frombuffer(bytearray(given[0].numpy().tobytes()), dtype=torch.int64),)
    )
    with caplog.at_level(logging.WARNING):
        assert_as_without_graphs(model)
    assert len(graphs) == 1 and "without a CUDA graph: its result differs" in caplog.text


def test_a_step_that_cannot_be_recorded_runs_plainly(graphs, caplog, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing\nmore lines")

    monkeypatch.setattr(torch.cuda, "graph", refuse)
    assert_as_without_graphs(tiny.model("gpt"))
    assert not graphs and caplog.text.count("without a CUDA graph: operation not permitted") == 1
