"""The loops that NumPy cannot express, compiled by Numba. Import them where they are called.

Numba's cache notices changes to a function's own file only, so kernels never call across files.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Returns a function that Numba compiles on first use, and that runs without the GIL."""
    try:
        # The machine code is kept beside the source or, if that is read-only, in the user's cache.
        return cast(_Function, numba.njit(function, nogil=True, cache=True))
    except RuntimeError:  # Neither can be written to.
        return cast(_Function, numba.njit(function, nogil=True))
