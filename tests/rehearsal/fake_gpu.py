"""An H100 whose tensors have shapes and no values. `install` changes torch for the whole process."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed import fake_pg  # noqa: F401  Registers the "fake" back end.
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from megalith.models.ops import torch_internals
from tests.rehearsal.fp8_rules import check_scaled_mm

aten = torch.ops.aten

# CUDA's kernels for these take one floating-point type, which fake tensors do not always check.
_OF_ONE_TYPE = {
    "mm",
    "addmm",
    "addmm_",
    "bmm",
    "baddbmm",
    "_grouped_mm",
    "native_layer_norm",
    "_flash_attention_forward",
}


class Idle:
    """A stream or an event."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return Idle


def _note(name, waits=False):
    """Shows a call that goes past the dispatcher among the others."""
    for mode in _get_current_dispatch_mode_stack()[:1]:
        mode.calls.append((name, []))
        mode.waits += [name] * waits


class Event(Idle):
    """Shows among the calls when it is queued, and when the host waits for it."""

    def record(self, *_):
        _note("record")

    def synchronize(self):
        _note("synchronize", waits=True)


class Graph(Idle):
    """Shows among the calls when it is replayed."""

    def replay(self):
        _note("replay")


@contextmanager
def _capture(graph, pool, stream, capture_error_mode):
    """Refuses what CUDA cannot record. The recorded calls are not executed, so they show as one."""
    gpu = _get_current_dispatch_mode_stack()[0]
    calls, waits, copies = len(gpu.calls), len(gpu.waits), gpu.host_copies
    yield
    names = {name for name, _ in gpu.calls[calls:]}
    if gpu.waits[waits:] or gpu.host_copies > copies:
        raise AssertionError(f"a graph cannot hold {gpu.waits[waits:] or 'a copy to or from the host'}")
    if collectives := [
        name for name in names if "allreduce" in name or "all_" in name or "scatter_tensor" in name
    ]:
        raise AssertionError(f"a graph must not hold the collective {collectives[0]}")
    gpu.calls[calls:] = [("capture", [])]


class FakeGpu(TorchDispatchMode):
    """Host tensors keep their values.

    A tensor that is read back from the device is filled with `reading`. A single floating-point number is 0, so
    that no update is skipped, and any other is 1.
    """

    supports_higher_order_operators = True
    reading = 1

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.waits, self.calls, self.precisions = [], [], set()
        self.host_copies, self.views = 0, set()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if operator is torch.ops.prim.device.default:  # Most calls are this one.
            return args[0].fake_device
        kwargs = kwargs or {}
        if (
            torch.is_inference_mode_enabled()
        ):  # Autograd is what splits up `to`, `item` and the like otherwise.
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target = torch.device(kwargs.get("device") or "meta")
        if "c10d" in operator.namespace:
            _check_as_nccl_does(operator, tensors)
        if target.type != "cuda" and not any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return operator(*args, **kwargs)

        name = operator.name().partition("::")[2] or operator.name()
        _check_as_cuda_does(name, tensors, args, kwargs)
        self.calls.append((name, [list(tensor.shape) for tensor in tensors]))
        self.views |= {name} if getattr(operator, "is_view", False) else set()
        if name.partition(".")[0].endswith("mm"):
            self.precisions.add(torch.get_float32_matmul_precision())
        if (
            operator is aten._fused_adamw_.tensor_lr
        ):  # It works in place, and torch has no fake kernel for it.
            return None
        if operator is aten._local_scalar_dense.default:
            self.waits.append("item")
            return torch.tensor(not args[0].is_floating_point(), dtype=args[0].dtype).item()
        if (
            operator is aten.nonzero.default
        ):  # Of a mask of real tokens: one is padding, so that there is a mask.
            self.waits.append("nonzero")
            with self._fake:
                return args[0].new_empty(max(1, args[0].numel() - 1), args[0].dim(), dtype=torch.int64)
        if operator is aten._to_copy.default and target.type not in ("meta", args[0].device.type):
            self.host_copies += 1
            self.waits += [f"copy to {target.type}"] * (not kwargs.get("non_blocking"))
            if target.type == "cpu":
                return torch.full(args[0].shape, self.reading, dtype=kwargs.get("dtype") or args[0].dtype)
        if operator is aten.copy_.default and args[0].device != args[1].device:
            self.host_copies += 1
            self.waits += [f"copy to {args[0].device.type}"] * (args[2:] != (True,))
            return args[0]
        if target.type == "cpu":
            return torch.empty(args[0].shape, dtype=args[0].dtype)  # Offloading's buffer.
        with self._fake:  # It raises for an operator whose result's size the host would have to ask for.
            return operator(*args, **kwargs)


def _check_as_nccl_does(operator, tensors):
    if not all(tensor.is_cuda for tensor in tensors):
        raise AssertionError(f"{operator} got a host tensor, which NCCL refuses")
    if operator.namespace == "c10d" and not all(map(is_non_overlapping_and_dense_or_false, tensors)):
        raise AssertionError(f"{operator} got a tensor with gaps, which NCCL refuses")


def _check_as_cuda_does(name, tensors, args, kwargs):
    if kwargs.get("generator") is not None:  # A CPU build of torch has no other kind.
        raise AssertionError(f"{name} got a host generator, which CUDA refuses")
    if name in _OF_ONE_TYPE and len({one.dtype for one in tensors if one.is_floating_point()}) > 1:
        raise AssertionError(f"{name} got tensors of several types, which CUDA refuses")
    if name == "_scaled_mm":
        check_scaled_mm(*args, **kwargs)
    if name.partition(".")[0] == "_fused_adamw_":
        for parts in zip(*args[:4], strict=True):
            strides = {
                tuple(s for s, size in zip(p.stride(), p.shape, strict=True) if size > 1) for p in parts
            }
            if len(strides) > 1:
                raise AssertionError(f"{name} got a weight, gradient and moments of unlike strides")


def _index(tensor, key):
    """Torch would make a list of indices into a tensor on the device, past the dispatcher."""
    parts = key if isinstance(key, tuple) else (key,)
    parts = [torch.tensor(part, device=tensor.device) if isinstance(part, list) else part for part in parts]
    return torch.Tensor.__getitem__(tensor, tuple(parts))


def _set_data(parameter, values):
    """This is how a parameter moves to the device, and for that it must change its class."""
    if isinstance(values, FakeTensor):
        moved = nn.Parameter(values, parameter.requires_grad)
        torch._C._swap_tensor_impl(parameter, moved)
        parameter.__class__, parameter.__dict__ = FakeTensor, moved.__dict__
    else:
        torch.Tensor.data.__set__(parameter, values)


def install():
    card = SimpleNamespace(name="H100", major=9, minor=0, uuid="the only one", total_memory=80 * 2**30)
    answers = {
        "_lazy_init": None,
        "set_device": None,
        "synchronize": None,
        "empty_cache": None,
        "graph_pool_handle": (0, 1),
        "memory_reserved": 0,
        "mem_get_info": (card.total_memory, card.total_memory),
        "get_sync_debug_mode": 0,
        "set_sync_debug_mode": None,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "current_device": 0,
        "device_count": 1,
        "is_bf16_supported": True,
        "get_device_capability": (card.major, card.minor),
        "get_device_properties": card,
        "current_stream": Idle(),
        "stream": nullcontext(),
        "device": nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.set_rng_state = lambda *_: _note("set_rng_state")
    torch.cuda._initialized = True
    _foreach_supported_types.append(FakeTensor)  # Or norms would take a call for each tensor.
    FakeTensorMode.avoid_device_init = True
    torch.cuda.Stream, torch.cuda.Event = Idle, Event
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, _capture
    torch_internals.guarding_capture = lambda *_: nullcontext()  # A CPU build of torch has none of its calls.
    torch.cuda.default_generators = (torch.Generator(),)
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.autograd.set_multithreading_enabled(False)
    join = dist.init_process_group
    dist.init_process_group = lambda backend, **options: join("fake", **options)
    # These go past the dispatcher.
    torch.Tensor.pin_memory = lambda tensor: tensor
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
    FakeTensor.__getitem__ = _index
    nn.Parameter.data = property(torch.Tensor.data.__get__, _set_data)
    on_host = torch.tensor
    torch.tensor = lambda values, *, device=None, **options: on_host(values, **options).to(device or "cpu")
    FakeTensor.new_tensor = lambda like, values: torch.tensor(values, dtype=like.dtype, device=like.device)
