"""The CUDA paths on a CPU: their devices, shapes, collectives and waits, and none of their values."""

import hashlib
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from megalith.models import find_compiler
from tests.rehearsal.cases import (
    CASES,
    COMMANDS,
    HIDDEN,
    LARGE,
    MORE_CASES,
    MORE_COMMANDS,
    MORE_REPLAYS,
    REPLAYS,
    VOCABULARY,
    Commands,
    Replays,
)
from tests.support import ROOT
from tests.train.conftest import configs, corpus  # noqa: F401

SOURCE = Path(__file__).with_name("absent_cuda.cpp")


@pytest.fixture
def library(pytestconfig):
    if not (compiler := find_compiler("cpu")):
        pytest.skip("there is no C++ compiler")
    if torch.version.cuda or sys.platform != "linux":
        pytest.skip("fake CUDA tensors need Linux and a CPU build of torch")
    home = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()[:16]
    built = pytestconfig.cache.mkdir("rehearsal") / f"{key}.so"
    if not built.exists():
        links = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include"]
        subprocess.run([compiler, *flags, SOURCE, *links, "-o", built], check=True)
    return built


def rehearsed(cases, library, configs, tmp_path):  # noqa: F811
    arguments = [library, configs["gpt"].parent, tmp_path / "seen.json", *cases]
    subprocess.run([sys.executable, "-m", "tests.rehearsal", *arguments], cwd=ROOT, check=True, timeout=600)
    seen = json.loads((tmp_path / "seen.json").read_text())

    assert seen["mistakes"]["waits"] == ["item", "copy to cuda", "copy to cpu"]
    reasons = (
        "host tensor",
        "gaps",
        "host generator",
        "several types",
        "device",
        "numpy",
        "the host",
        "collective",
    )
    for reason, error in zip(reasons, seen["mistakes"]["errors"], strict=True):
        assert reason in error
    failures = [f"{name}: {seen[name]['error']}" for name in cases if "error" in seen[name]]
    assert not failures, "\n".join(failures)
    for name, case in cases.items():
        if isinstance(case, Replays):
            assert_a_step_is_replays_and_few_calls(name, case, seen[name])
            continue
        if isinstance(case, Commands):
            assert case.logs in seen[name]["logged"], name
            # A command that had stayed on the CPU would prove nothing.
            assert all({"mm", "addmm"} & set(operators) for operators in seen[name]["commands"]), name
            continue
        assert seen[name].get("decoded") == ([[1, 1, 1]] * 2 if case.decodes else None), name
        assert 0 < len(seen[name]["waits"]) <= case.waits, f"{name} waits for {seen[name]['waits']}"
        assert seen[name]["precisions"] == ["high" if "tf32=true" in case.layout else "highest"], name
    return seen


@pytest.mark.slow
def test_the_shipped_llama_and_mixtral_at_their_size(library, configs, tmp_path):  # noqa: F811
    seen = rehearsed(LARGE, library, configs, tmp_path)
    # Of 32 heads, tensor 2 and context 4 leave a rank 4, for all the tokens.
    queries = [shapes[0] for name, shapes in seen["llama"]["calls"] if name == "_flash_attention_forward"]
    assert queries == [[32768, 4, 128]] * 32 * 2


@pytest.mark.slow
def test_the_other_optimizers_heads_and_decoding_layouts(library, configs, tmp_path):  # noqa: F811
    rehearsed(MORE_CASES | MORE_COMMANDS, library, configs, tmp_path)


@pytest.mark.slow
def test_every_task_is_recorded_and_replayed(library, configs, tmp_path):  # noqa: F811
    seen = rehearsed(MORE_REPLAYS, library, configs, tmp_path)
    # Outside the graphs, a block adds only the cast of its weights and the zeroing of its gradients.
    assert host_calls(seen["deep-replays"]) - host_calls(seen["gpt-replays"]) <= 2 * (12 - 2)


def test_every_family_layout_and_command_on_a_fake_gpu(library, configs, tmp_path):  # noqa: F811
    """One test, so that one worker pays for the process."""
    seen = rehearsed(CASES | COMMANDS | REPLAYS, library, configs, tmp_path)
    operators = {name: [operator for operator, _ in seen[name]["calls"]] for name in CASES}
    assert all("_flash_attention_forward" in operators[name] for name in ("bert", "gpt-documents", "t5"))
    assert_dropout_is_recomputed_from_the_default_generator(operators["gpt-compiled"])
    assert "baddbmm" in operators["gpt-compiled"], "Muon skipped its update"
    assert_dropout_is_recomputed_from_the_same_state(seen["plug-in"]["commands"][0])
    assert_sums_overlap_weight_gradients(operators["gpt-tensor"], "all_reduce_")
    assert_sums_overlap_weight_gradients(operators["bert-sequence"], "reduce_scatter_tensor")
    assert_matrices_get_no_pass_of_their_own(seen["gpt"]["calls"])
    assert_experts_get_no_pass_of_their_own(seen["experts-dealt-out"]["calls"], 2)
    assert_experts_get_no_pass_of_their_own(seen["experts-half"]["calls"], 4)


def host_calls(seen):
    return sum(name not in seen["views"] for name in seen["calls"])


def assert_a_step_is_replays_and_few_calls(name, case, seen):
    """A step has two micro-batches and the update. Gradient caching passes over each micro-batch twice."""
    assert (seen["warning"], seen["is_on"], seen["waits"]) == (None, True, []), name
    assert "capture" not in seen["calls"], name
    assert seen["calls"].count("replay") == 2 * (1 + ("embedding" in case.task)) + 1, name
    assert host_calls(seen) <= case.calls, name


def assert_dropout_is_recomputed_from_the_default_generator(operators):
    assert {"run_and_save_rng_state", "run_with_rng_state"} <= set(operators)
    assert "graphsafe_run_with_rng_state" not in operators


def assert_dropout_is_recomputed_from_the_same_state(operators):
    """Two blocks run forward. In the backward pass, the GPU's generator is set before each runs again."""
    order = [name for name in operators if name in ("native_dropout", "set_rng_state")]
    draws = [place for place, name in enumerate(order) if name == "native_dropout"]
    assert len(draws) == 2 + 2
    assert all(order[place - 1] == "set_rng_state" for place in draws[2:])


def assert_sums_overlap_weight_gradients(operators, collective):
    """For attention and the MLP, in two blocks and two micro-batches."""
    starts = [place for place, operator in enumerate(operators) if operator == collective]
    assert len(starts) == 2 * 2 * 2
    for start in starts:
        assert {"mm", "mm.out", "addmm.dtype_out"} & set(
            operators[start : operators.index("wait_tensor", start)]
        )


def operators_on(calls, *shapes):
    return [operator for operator, given in calls if given and tuple(given[0]) in shapes]


def assert_experts_get_no_pass_of_their_own(calls, experts):
    matrices = (4 * HIDDEN, HIDDEN), (HIDDEN, 4 * HIDDEN)
    assert "add_.Tensor" not in operators_on(calls, *((experts, *shape) for shape in matrices))
    assert "add_.Tensor" not in operators_on(calls, *matrices)
    assert [name for name, _ in calls].count("synchronize") == 1  # For the step's results.


def assert_matrices_get_no_pass_of_their_own(calls):
    on = partial(operators_on, calls)

    # Each micro-batch's four products in each of two blocks go straight to the sum.
    of_blocks = on((3 * HIDDEN, HIDDEN), (HIDDEN, HIDDEN), (4 * HIDDEN, HIDDEN), (HIDDEN, 4 * HIDDEN))
    assert (of_blocks.count("addmm.dtype_out"), of_blocks.count("add_.Tensor")) == (2 * 2 * 4, 0)
    aligned = (VOCABULARY - VOCABULARY % 64, HIDDEN)
    assert (on(aligned).count("addmm.dtype_out"), on(aligned).count("add_.Tensor")) == (2, 0)
    # Neither use of the embedding makes a gradient for autograd to add.
    of_table = on((VOCABULARY, HIDDEN))
    assert not {"constant_pad_nd", "zero_", "add_.Tensor"} & set(of_table)
    assert [of_table.count(name) for name in ("add.Tensor", "addcmul_", "index_put_")] == [0, 2, 2]
