"""Runs with rounded batches and replayed graphs, on a CPU whose stand-in repeats operators as a CUDA graph would."""

import pytest

from megalith.train import train
from tests.models.kernels import stand_in_for_flash
from tests.train import cuda_graphs, every_task
from tests.train.runs import Run, assert_same_run

GRAPHS = "hardware.cuda_graphs=true"
QUICK = {"bert", "documents", "experts", "pairs", "spans", "lora", "teacher", "embedding", "preference"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return every_task.write_files(tmp_path_factory.mktemp("every_task"))


@pytest.fixture
def card(monkeypatch):
    return cuda_graphs.install(monkeypatch)


def untimed(rows):
    return [{name: value for name, value in row.items() if "second" not in name} for row in rows]


@pytest.mark.parametrize(
    "task", [pytest.param(task, marks=[pytest.mark.slow] * (task not in QUICK)) for task in every_task.TASKS]
)
def test_every_task_trains_and_validates_as_it_does_without_graphs(
    files, corpus, tmp_path, monkeypatch, capsys, task
):
    settings = [*every_task.task_settings(task, files, corpus), "hardware.accelerator=cpu"]
    train([*settings, f"run_dir={tmp_path}/exact"])
    card = cuda_graphs.install(monkeypatch)
    stand_in_for_flash(monkeypatch)
    train([*settings, f"run_dir={tmp_path}/replayed", GRAPHS])
    replayed, exact = Run(tmp_path / "replayed"), Run(tmp_path / "exact")
    assert_same_run(replayed, exact, 2e-5)
    for row, expected in zip(untimed(replayed.rows), untimed(exact.rows), strict=True):
        assert row.pop("expert_load", None) == expected.pop("expert_load", None)
        assert row == pytest.approx(expected, abs=1e-4)
    assert "Warning" not in capsys.readouterr().err
    # Training and validation each replay a graph on a batch that it was not recorded for; so does the update.
    assert card.reused >= {"backward", "forward", "update"}
