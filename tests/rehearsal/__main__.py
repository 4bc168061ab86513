"""python -m tests.rehearsal LIBRARY CONFIGS OUTPUT CASE... runs those cases on a fake GPU."""

import ctypes
import sys

ctypes.CDLL(sys.argv[1])  # Before torch, which settles its CUDA hooks as it is imported.

from tests.rehearsal.steps import main  # noqa: E402

main(*sys.argv[2:])
