import json
import runpy

import pytest

import tests.ranks  # noqa: F401  Its ranks start sooner.
from tests.support import ROOT


def test_the_example_gives_the_same_losses_on_one_rank_and_on_four(tmp_path, capsys):
    _, block = (ROOT / "packages/parallel/README.md").read_text().split("```python")
    (tmp_path / "example.py").write_text(block.partition("```")[0])
    runpy.run_path(str(tmp_path / "example.py"), run_name="__main__")
    alone, split = map(json.loads, capsys.readouterr().out.splitlines())
    assert alone[0] > alone[1] > alone[2]
    assert split == pytest.approx(alone, abs=1e-5)
