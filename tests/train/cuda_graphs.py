"""A stand-in for CUDA graphs that works on a CPU's values. tests/rehearsal has the CUDA kernels, without values."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.train import stand_ins

_WAIT_FOR_THE_DEVICE = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}


class Card:
    """What the stand-in has done, and the memory that it pretends to have."""

    def __init__(self):
        self.recorded, self.replays = 0, 0
        self.reused = set()
        """The kinds of graph that have been replayed on other values than they were recorded with."""
        self.reserved, self.total, self.graph_bytes = 0, 2**40, 1


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operators on the same memory, with no Python between them."""

    def __init__(self, card):
        super().__init__()
        self._card, self._calls, self._own, self._overwritten = card, [], {}, {}
        self._names, self._ids = set(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator._overloadpacket.__name__
        assert not reads_values(operator), f"{operator} reads values on the host"
        assert "c10d" not in operator.namespace, f"{operator} is a collective"
        assert name != "lift_fresh" or not args[0].dim(), "a tensor is copied from the host"
        given = dict(zip((one.name for one in operator._schema.arguments), args, strict=False)) | kwargs
        if name in ("index", "index_put_"):
            assert all(one is None or one.dtype != torch.bool for one in args[1]), (
                "a mask is used as an index"
            )
        for argument in operator._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in _tensors(given.get(argument.name)):
                    if (place := _place(tensor)) not in self._own and place not in self._overwritten:
                        self._overwritten[place] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        self._names.add(name)
        for tensor in _tensors((args, kwargs)):
            if _place(tensor) not in self._own and not tensor.is_floating_point():
                self._ids.append((tensor.detach(), tensor.clone()))
        result = operator(*args, **kwargs)
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            read = {_place(tensor) for tensor in _tensors((args, kwargs))}
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
            self._own |= {
                _place(tensor): tensor for tensor in _tensors(call[2]) if _place(tensor) not in read
            }
            self._calls.append((operator, *call))
        return result

    def undo(self):
        """A real recording executes nothing, so it changes no tensor, and its results hold no values."""
        for storage, before in self._overwritten.values():
            storage.copy_(before)
        for tensor in self._own.values():
            tensor.untyped_storage().fill_(255)

    @torch.no_grad()
    def replay(self):
        self._card.replays += 1
        if "embedding" not in self._names:
            self._card.reused.add("update")
        elif not all(now.equal(then) for now, then in self._ids):
            self._card.reused.add(
                "backward" if any("backward" in name for name in self._names) else "forward"
            )
        for operator, args, kwargs, results in self._calls:
            for memory, value in zip(_tensors(results), _tensors(operator(*args, **kwargs)), strict=True):
                if memory.data_ptr() != value.data_ptr():
                    memory.copy_(value)


def reads_values(operator):
    """Whether the host would have to wait for the device."""
    return operator._overloadpacket.__name__ in _WAIT_FOR_THE_DEVICE


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def _place(tensor):
    return tensor.untyped_storage().data_ptr()


def install(monkeypatch):
    """Lets `hardware.cuda_graphs=true` run on a CPU. Returns the card."""
    card, stream = Card(), SimpleNamespace(wait_stream=lambda _: None)

    @contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        try:
            with torch.random.fork_rng([]), graph:
                yield
        finally:
            graph.undo()
        card.recorded += 1
        card.reserved += card.graph_bytes

    for name, value in {
        "CUDAGraph": lambda: Graph(card),
        "graph": capture,
        "graph_pool_handle": object,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "synchronize": lambda: None,
        "empty_cache": lambda: setattr(card, "reserved", 0),
        "memory_reserved": lambda: card.reserved,
        "mem_get_info": lambda: (card.total - card.reserved, card.total),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr("megalith.models.ops.torch_internals.guarding_capture", lambda *_: nullcontext())
    stand_ins.take_no_cpu_shortcuts(monkeypatch)
    stand_ins.allow_on_cpu(monkeypatch)
    return card
