"""The check of the fast paths before the first step, on a CPU that stands in for flash attention and CUDA graphs."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.utils.flop_counter  # The compiler imports it, which fails once flash attention is replaced.
from torch.utils.checkpoint import checkpoint

from megalith.train import train
from megalith.train.engine import rank, startup_check
from tests.models.kernels import flash_on_cpu, stand_in_for_flash
from tests.ranks import on_ranks
from tests.train import cuda_graphs
from tests.train.runs import CALM_ADAM, DROPOUT, Run, assert_same_run, layout

GRAPHS = "hardware.cuda_graphs=true"
SHARED = (CALM_ADAM, "model.head_size=8", "duration.steps=2")  # Flash attention needs such heads.


def with_another_scale(*arguments, scale, **options):
    return flash_on_cpu(*arguments, scale=scale * 4, **options)


def with_a_wrong_backward(query, key, value, *arguments, **options):
    """Its result is right, and the values' gradient is doubled."""
    return flash_on_cpu(query, key, 2 * value - value.detach(), *arguments, **options)


def that_does_not_build(*_, **__):
    raise RuntimeError("the backend raised:\nno kernel image is available\nfor this device")


def plant(monkeypatch, kernel):
    card = cuda_graphs.install(monkeypatch)
    stand_in_for_flash(monkeypatch)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", kernel)
    return card


def warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (with_another_scale, "gradient"),
        (with_a_wrong_backward, "gradient"),
        (that_does_not_build, "(the backend raised: no kernel image is available)"),
    ],
)
def test_a_wrong_kernel_is_caught_and_the_run_takes_the_plain_path(
    run, baseline, monkeypatch, capsys, kernel, reason
):
    expected = baseline("bert", *SHARED)
    plant(monkeypatch, kernel)
    actual = run("bert", *SHARED, GRAPHS)
    (line,) = warnings(capsys)
    assert "failed their check" in line and reason in line
    assert_same_run(actual, expected, 1e-5)


@pytest.mark.parametrize("kernel", [flash_on_cpu, with_a_wrong_backward])
def test_bf16_leaves_room_for_rounding_but_not_for_a_wrong_kernel(run, monkeypatch, capsys, kernel):
    plant(monkeypatch, kernel)
    run("bert", *SHARED, GRAPHS, *DROPOUT, "precision.dtype=bf16", "precision.half_weights=true")
    assert len(warnings(capsys)) == (kernel is not flash_on_cpu)


def test_a_graph_that_replays_wrongly_is_caught(run, baseline, monkeypatch, capsys):
    expected = baseline("gpt", CALM_ADAM)
    plant(monkeypatch, flash_on_cpu)
    monkeypatch.setattr(cuda_graphs.Graph, "replay", lambda _: None)
    assert_same_run(run("gpt", CALM_ADAM, GRAPHS), expected, 1e-5)
    assert "token_loss is nan" in warnings(capsys)[0]


def test_the_check_changes_no_result(run, monkeypatch):
    plant(monkeypatch, flash_on_cpu)
    settings = (GRAPHS, *DROPOUT, *SHARED, "model.moe.scores=sigmoid", "model.moe.bias_rate=0.1")
    checked = run("moe", *settings)
    with patch.object(rank, "check_on_device", lambda *_: None):
        assert_same_run(checked, run("moe", *settings))


def reading_on_the_host(query, *arguments, **options):
    query.sum().item()
    return flash_on_cpu(query, *arguments, **options)


def train_with_a_fault_on_rank_1(settings, kernel):
    """Returns what the check has decided on this rank."""
    decided, check = [], rank.check_on_device

    def noting(job, world, model):
        warning = check(job, world, model)
        decided.extend([warning, model.replays_graphs, model.is_plain])
        return warning

    with pytest.MonkeyPatch.context() as monkeypatch:
        plant(
            monkeypatch, lambda *given, **more: (kernel if dist.get_rank() else flash_on_cpu)(*given, **more)
        )
        monkeypatch.setattr(rank, "check_on_device", noting)
        train(settings)
    return decided


@pytest.mark.parametrize(
    ("kernel", "says", "is_plain"),
    [
        (with_a_wrong_backward, "failed their check", True),
        (that_does_not_build, "no kernel image", True),
        (reading_on_the_host, "could not be recorded", False),
    ],
)
def test_the_ranks_decide_together(configs, baseline, tmp_path, kernel, says, is_plain):
    settings = [configs["bert"], *SHARED, GRAPHS, f"run_dir={tmp_path}"]
    first, second = on_ranks(train_with_a_fault_on_rank_1, 2, settings, kernel)
    assert first == second and says in first[0] and first[1:] == [False, is_plain]
    assert_same_run(Run(tmp_path), baseline("bert", *SHARED), 1e-5)


def train_with_no_memory_for_the_plain_path_on_rank_1(settings):
    """Returns the lines of the check."""
    lines, check = [], rank.check_on_device

    def refuse(*arguments, **options):
        if dist.get_rank():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return checkpoint(*arguments, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        plant(monkeypatch, flash_on_cpu)
        monkeypatch.setattr("megalith.models.ops.attention.checkpoint", refuse)
        monkeypatch.setattr(rank, "check_on_device", lambda *given: lines.append(check(*given)))
        train(settings)
    return lines


def test_a_plain_path_that_does_not_fit_on_one_rank_does_not_end_the_run(configs, baseline, tmp_path):
    settings = [configs["bert"], *SHARED, GRAPHS, "parallel.sharding=optimizer", f"run_dir={tmp_path}"]
    first, second = on_ranks(train_with_no_memory_for_the_plain_path_on_rank_1, 2, settings)
    assert first == second and "not checked" in first[0] and "out of memory" in first[0]
    assert_same_run(Run(tmp_path), baseline("bert", *SHARED), 1e-5)


def train_as_on_a_gpu(settings, kernel):
    """Returns the lines of the check, which a CPU without graphs would leave out."""
    lines, check = [], rank.check_on_device
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant(monkeypatch, kernel)
        monkeypatch.setattr(startup_check, "is_gpu", lambda _: True)
        monkeypatch.setattr(rank, "check_on_device", lambda *given: lines.append(check(*given)))
        train(settings)
    return lines


@pytest.mark.parametrize(
    ("kind", "text", "kernel"),
    [
        ("bert", "4 pipeline=2 sharding=full batch.micro_size=2", with_a_wrong_backward),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("bert", "2 sharding=gradients", that_does_not_build),
                ("bert", "2 tensor=2 sequence=true", that_does_not_build),
                ("t5", "4 tensor=2 sequence=true pipeline=2 memory.recompute=full", flash_on_cpu),
                ("gpt", "2 context=2 memory.offload=true", flash_on_cpu),
                ("moe", "2 expert=2 sharding=optimizer", flash_on_cpu),
                ("bert", "2 hardware.compile=true hardware.compile_backend=eager", flash_on_cpu),
            ]
        ),
    ],
)
def test_layouts_without_graphs_are_checked_too(configs, baseline, tmp_path, kind, text, kernel):
    settings = [configs[kind], *SHARED, *layout(text), f"run_dir={tmp_path}"]
    lines = on_ranks(train_as_on_a_gpu, int(text.split()[0]), settings, kernel)
    assert all((line is None) == (kernel is flash_on_cpu) for (line,) in lines), lines
    assert_same_run(Run(tmp_path), baseline(kind, *SHARED), 1e-5)
