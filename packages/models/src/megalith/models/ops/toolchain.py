"""Finds the tools that Triton and Inductor need at run time to build kernels."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path


def find_compiler(device_type: str) -> str | None:
    """Returns the path of the C compiler for Triton's launchers, or of the C++ compiler for a CPU's kernels."""
    variable, usual = ("CC", ("gcc", "clang")) if device_type == "cuda" else ("CXX", ("g++", "clang++"))
    names = os.environ.get(variable, "").split()[:1] or usual
    return next(filter(None, map(shutil.which, names)), None)


def missing_tool(device_type: str) -> str | None:
    """Returns which tool is missing and how to get it, or None if kernels can be built."""
    if device_type == "cuda" and not importlib.util.find_spec("triton"):
        return "Triton is not installed (install torch again, with its dependencies)"
    if not find_compiler(device_type):
        if device_type == "cuda":
            return "there is no C compiler (install gcc, or name one in CC)"
        return "there is no C++ compiler (install g++, or name one in CXX)"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python.h is missing (install Python's headers, such as the package python3-dev)"
    return None
