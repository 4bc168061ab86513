"""Imported once by the process that the tests' ranks fork from, so that no rank spends seconds on it."""

import os
import sys

import numba
import pytest  # noqa: F401
import torch.distributed.pipelining
import torch.utils.tensorboard  # noqa: F401

import megalith.train.engine.rank  # noqa: F401

numba.njit(lambda: 0)()
if sys.platform == "linux":
    # With more ranks than cores, gloo's thread otherwise preempts the one whose lock it then spins on.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
