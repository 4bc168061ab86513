"""Preference tuning follows TRL, and the manual's recipe reaches its accuracy."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, hub, shared
from tests.tokenize.test_chat import TURNS
from tests.train.labelled import write_lines
from tests.train.preferences import PAIRS, tune, write_base
from tests.train.runs import Run

pytestmark = pytest.mark.slow

# TRL also trains what a template writes after the token that ends a turn, so this one writes nothing there.
TEMPLATE = TURNS.replace("<|end|>\n", "<|end|>")
TEXTS = [{"prompt": "q" * n, "chosen": " yes" * (n % 3 + 1), "rejected": " no"} for n in range(1, 11)]


@pytest.mark.parametrize(("loss", "pairs"), [("dpo", PAIRS), ("ipo", PAIRS), ("dpo", TEXTS)])
def test_the_losses_are_trls(tmp_path, loss, pairs):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    write_base(tmp_path, TEMPLATE)
    write_lines(tmp_path / "train.jsonl", pairs)
    run = tune(tmp_path, tmp_path / "run", f"data.loss={loss}", "duration.epochs=3", "data.plain_text=true")

    settings = trl.DPOConfig(
        tmp_path / "trl",
        loss_type={"dpo": "sigmoid", "ipo": "ipo"}[loss],
        model_init_kwargs={"dtype": torch.float32, "attention_dropout": 0.0},
        per_device_train_batch_size=4,
        train_sampling_strategy="sequential",
        num_train_epochs=3,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        adam_epsilon=1e-3,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    trainer = trl.DPOTrainer(
        str(tmp_path / "base"), args=settings, train_dataset=datasets.Dataset.from_list(pairs)
    )
    trainer.train()
    theirs = [row for row in trainer.state.log_history if "loss" in row]
    assert len(theirs) == 9 and theirs[-1]["loss"] < 0.9 * theirs[0]["loss"]
    assert run.column("loss") == pytest.approx([row["loss"] for row in theirs], abs=1e-3)
    if loss == "dpo":
        assert run.column("margin") == pytest.approx([row["rewards/margins"] for row in theirs], abs=1e-3)


def test_the_manuals_recipe_passes_an_accuracy_of_0_8_and_its_export_chats(tmp_path):
    hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copy(shared("data/preferences/instruction-data-with-preference.json"), tmp_path)
    (recipe,) = re.findall(r"^```bash\n(.*?)^```", (ROOT / "docs/preferences.md").read_text(), re.M | re.S)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-ec", recipe], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert Run(tmp_path / "runs/polite").column("validation_accuracy")[-1] > 0.8
    assert "Paris" in done.stdout
