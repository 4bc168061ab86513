"""Imported once by the process that the tests' ranks fork from, so that no rank spends seconds on it."""

import numba
import pytest  # noqa: F401
import torch.utils.tensorboard  # noqa: F401

import megalith.train.rank  # noqa: F401

numba.njit(lambda: 0)()
