"""An H100 whose tensors have shapes and no values. `install` changes torch for the whole process."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class Idle:
    """A stream or an event."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return Idle


class Event(Idle):
    """Shows among the calls when it is queued, and when the host waits for it."""

    def record(self, *_):
        _get_current_dispatch_mode_stack()[0].calls.append(("record", []))

    def synchronize(self):
        _get_current_dispatch_mode_stack()[0].calls.append(("synchronize", []))


class FakeGpu(TorchDispatchMode):
    """Host tensors keep their values. Whatever is read back from the device is `reading`."""

    supports_higher_order_operators = True
    reading = 1

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.waits, self.calls, self.precisions = [], [], set()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if operator is torch.ops.prim.device.default:  # Most calls are this one.
            return args[0].fake_device
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target = torch.device(kwargs.get("device") or "meta")
        if "c10d" in operator.namespace and not all(tensor.is_cuda for tensor in tensors):
            raise AssertionError(f"{operator} got a host tensor, which NCCL refuses")
        if target.type != "cuda" and not any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return operator(*args, **kwargs)

        name = operator.name().partition("::")[2] or operator.name()
        self.calls.append((name, [list(tensor.shape) for tensor in tensors]))
        if name.partition(".")[0].endswith("mm"):
            self.precisions.add(torch.get_float32_matmul_precision())
        if operator is aten._local_scalar_dense.default:
            self.waits.append("item")
            return type(torch.zeros((), dtype=args[0].dtype).item())(1)
        if operator is aten._to_copy.default and target.type not in ("meta", args[0].device.type):
            self.waits += [f"copy to {target.type}"] * (not kwargs.get("non_blocking"))
            if target.type == "cpu":
                return torch.full(args[0].shape, self.reading, dtype=kwargs.get("dtype") or args[0].dtype)
        if operator is aten.copy_.default and args[0].device != args[1].device:
            self.waits += [f"copy to {args[0].device.type}"] * (args[2:] != (True,))
            return args[0]
        if target.type == "cpu":
            return torch.empty(args[0].shape, dtype=args[0].dtype)  # Offloading's buffer.
        with self._fake:  # It raises for an operator whose result's size the host would have to ask for.
            return operator(*args, **kwargs)


def install():
    card = SimpleNamespace(name="H100", major=9, minor=0, uuid="the only one", total_memory=80 * 2**30)
    answers = {
        "_lazy_init": None,
        "set_device": None,
        "synchronize": None,
        "set_rng_state": None,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "current_device": 0,
        "device_count": 1,
        "is_bf16_supported": True,
        "get_device_capability": (card.major, card.minor),
        "get_device_properties": card,
        "current_stream": Idle(),
        "stream": nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream, torch.cuda.Event = Idle, Event
    torch.cuda.default_generators = (torch.Generator(),)
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.autograd.set_multithreading_enabled(False)
    # These three go past the dispatcher.
    torch.Tensor.pin_memory = lambda tensor: tensor
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()
    on_host = torch.tensor
    torch.tensor = lambda values, *, device=None, **options: on_host(values, **options).to(device or "cpu")
