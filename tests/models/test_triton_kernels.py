"""The Triton kernels: their values in Triton's interpreter, and their compilation for real cards."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def run_with_triton(function, *, interpreted, cache):
    """Triton reads its mode when it is imported, so each check has a process of its own."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpreted)), "TRITON_CACHE_DIR": str(cache)}
    program = f"from tests.models import triton_checks; triton_checks.{function}"
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "check", ["attention_values", "attention_dropout", "attention_operators", "expert_gradients"]
)
def test_in_the_interpreter(check, tmp_path):
    run_with_triton(f"{check}()", interpreted=True, cache=tmp_path)


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernels_compile(architecture, tmp_path):
    run_with_triton(f"compile_for({architecture})", interpreted=False, cache=tmp_path)
