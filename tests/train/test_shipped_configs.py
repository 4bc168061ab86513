"""The shipped configs work by name, away from the clone."""

import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from megalith.train import TrainError, load_settings
from tests.support import ROOT

DATA = ["tokenizer.type=null", "tokenizer.source=bpe", "data.prefixes=corpus"]


def test_a_name_means_the_shipped_config_unless_a_file_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shipped = load_settings([ROOT / "configs/gpt-0.125b.yaml", *DATA]).config
    (tmp_path / "gpt-0.125b").mkdir()
    assert load_settings(["gpt-0.125b", *DATA]).config == shipped
    assert load_settings(["gpt-0.125b.yaml", *DATA]).config == shipped
    (tmp_path / "gpt-0.125b.yaml").write_text((ROOT / "configs/gpt-small.yaml").read_text())
    assert load_settings(["gpt-0.125b.yaml", *DATA]).config.model != shipped.model
    with pytest.raises(TrainError, match="give its name alone: gpt-small"):
        load_settings(["configs/gpt-small.yaml", *DATA])
    with pytest.raises(TrainError, match=r"shipped configs, which are .*bert-base"):
        load_settings(["gpt-tiny", *DATA])


@pytest.mark.parametrize("project", [ROOT, ROOT / "packages/train"], ids=["bundle", "train"])
def test_the_wheels_hold_every_config(project, tmp_path):
    (wheel,) = WheelBuilder(str(project)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {f"megalith/train/configs/{path.name}" for path in ROOT.glob("configs/*.yaml")} <= names
