"""Checks whether this machine has the tools that torch.compile needs at run time."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path


def find_compiler(device_type: str) -> str | None:
    """Returns the path of the compiler that is needed, or None. Triton needs one for C, and a CPU one for C++."""
    variable, usual = ("CC", ("gcc", "clang")) if device_type == "cuda" else ("CXX", ("g++", "clang++"))
    names = os.environ.get(variable, "").split()[:1] or usual
    return next(filter(None, map(shutil.which, names)), None)


def missing_tool(device_type: str) -> str | None:
    """Returns a clause that names the missing tool and how to get it, or None if all are there."""
    if device_type == "cuda" and not importlib.util.find_spec("triton"):
        return "Triton is not installed (install torch again, with its dependencies)"
    if not find_compiler(device_type):
        if device_type == "cuda":
            return "there is no C compiler (install gcc, or name one in CC)"
        return "there is no C++ compiler (install g++, or name one in CXX)"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python.h is missing (install Python's headers, such as the package python3-dev)"
    return None
