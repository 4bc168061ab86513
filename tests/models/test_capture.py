"""What a recording leaves behind, with stand-ins that fail as torch 2.11's capture does."""

import gc
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from megalith.models import capturing


class Generator:
    def __init__(self, state):
        self.state = state

    def graphsafe_get_state(self):
        return Generator(self.state)

    def clone_state(self):
        return Generator(SimpleNamespace(**vars(self.state)))

    def graphsafe_set_state(self, other):
        self.state = other.state


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("draws", [False, True])
def test_a_recording_leaves_the_stream_the_generator_and_the_allocator_usable(monkeypatch, draws, fails):
    seeded = SimpleNamespace(is_capturing=False)
    generator, card = Generator(seeded), SimpleNamespace(stream="default", pools=set())

    @contextmanager
    def on_stream(stream):
        before, card.stream = card.stream, stream
        try:
            yield
        finally:
            card.stream = before

    @contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        before, card.stream, generator.state.is_capturing = card.stream, stream, True
        card.pools.add(pool)
        yield
        if fails:
            raise RuntimeError("operation failed due to a previous error during capture")
        card.stream, generator.state.is_capturing = before, False
        card.pools.remove(pool)

    stand_ins = {
        "stream": on_stream,
        "graph": capture,
        "current_device": int,
        "default_generators": [generator],
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
    monkeypatch.setattr(
        torch._C, "_cuda_endAllocateToPool", lambda _, pool: card.pools.remove(pool), raising=False
    )

    collected = gc.isenabled()
    with (
        pytest.raises(RuntimeError) if fails else nullcontext(),
        capturing(None, "pool", "side", draws=draws),
    ):
        assert not gc.isenabled() and (generator.state is seeded) == draws
    assert (card.stream, card.pools, generator.state.is_capturing) == ("default", set(), False)
    assert gc.isenabled() == collected
    # Other graphs read the seeded state, so only a caller that drops them all may lose it.
    assert (generator.state is seeded) == (not (draws and fails))
