"""Which attention kernel a run's settings choose."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch
import yaml
from torch.nn import attention

from megalith.models import has_flash_attention_3
from megalith.models.ops.attention import DotProductAttention
from megalith.train import load_settings, train
from megalith.train.migrations.config import upgrade_resolved_config
from tests.train.runs import Run


@pytest.fixture
def flash_3(monkeypatch):
    """Stands in for the package, and for the kernels that torch would register from it."""
    module = ModuleType("flash_attn_interface")
    module.__spec__ = ModuleSpec(module.__name__, None)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    kernels = attention._registry._FLASH_ATTENTION_IMPLS
    monkeypatch.setitem(kernels, "FA3", lambda: SimpleNamespace(remove=lambda: None))
    return kernels


def test_flash_attention_3_needs_a_hopper_card_and_a_package_that_loads(flash_3, monkeypatch, caplog):
    found = {}
    for major in (8, 10, 9):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, major=major: (major, 0))
        found[major] = has_flash_attention_3(torch.device("cuda"))
    assert found == {8: False, 9: True, 10: False} and not has_flash_attention_3(torch.device("cpu"))
    flash_3["FA3"] = attention._fa3.register_flash_attention_fa3  # It finds no kernels in the stand-in.
    assert not has_flash_attention_3(torch.device("cuda")) and "does not load" in caplog.text


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("hardware.attention=auto", "FA3"),
        ("model.attention_dropout=0.1", None),
        ("hardware.attention=flash", None),
    ],
)
def test_a_run_takes_flash_attention_3_where_it_can(
    flash_3, configs, tmp_path, monkeypatch, setting, expected
):
    seen, forward = set(), DotProductAttention.forward

    def noted(*arguments):
        seen.add(attention.current_flash_attention_impl())
        return forward(*arguments)

    monkeypatch.setattr("megalith.train.model.specs.kernels.has_flash_attention_3", lambda _: True)
    monkeypatch.setattr(DotProductAttention, "forward", noted)
    train([configs["gpt"], f"run_dir={tmp_path}", "duration.steps=1", setting])
    assert seen == {expected} and attention.current_flash_attention_impl() is None


def test_settings_and_runs_that_name_flex_attention_still_open(configs, tmp_path, caplog):
    settings = [configs["gpt"], f"run_dir={tmp_path}", "duration.pause_every=2"]
    assert load_settings([*settings, "hardware.attention=flex"]).config.hardware.attention == "auto"
    assert "read as auto" in caplog.text
    train(settings)
    path = tmp_path / "config.yaml"
    stored = yaml.safe_load(path.read_text())
    stored["hardware"]["attention"] = "flex"
    assert "attention" not in upgrade_resolved_config(stored)["hardware"], "a checkpoint's config keeps it"
    path.write_text(yaml.safe_dump(stored))
    train([path])
    assert Run(tmp_path).steps_with("step")[-1] == 4
