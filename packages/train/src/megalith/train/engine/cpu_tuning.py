"""Tunes the allocator and the kernel caches for training on a CPU, in a process that Megalith has to itself."""

import ctypes
import os
import platform

from torch import nn

from megalith.models import use_fast_cpu_linear

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_KEPT_KERNELS = 128


def tune_cpu(model: nn.Module) -> None:
    """Speeds up the model and the whole process. Call it before the model first runs. It cannot be undone."""
    _keep_freed_memory()
    _keep_few_kernels()
    use_fast_cpu_linear(model)


def _keep_freed_memory() -> None:
    """Stops glibc from handing large blocks back to the system, which each step would pay to fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _keep_few_kernels() -> None:
    """Shrinks the caches of oneDNN and torch, which by default keep a kernel for each of the last 1,024 shapes.

    Without padding most steps bring new shapes, and each kept kernel strands a megabyte or more of the heap.
    """
    for name in _KERNEL_CACHES:
        os.environ.setdefault(name, str(_KEPT_KERNELS))
