"""`megalith report` shows what the runs logged."""

import base64
import json
import re
from array import array

import pytest

from megalith.train.tools.report.charts import condense
from megalith.train.tools.report.history import History, Series
from tests.support import megalith


def cells(page, heading):
    return re.findall("<td>(.*?)</td>", re.search(f"<tr><th>{heading}</th>(.*?)</tr>", page)[1])


def write_run(folder, rows, ending=""):
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + ending)
    return folder


def test_two_runs_on_one_page(baseline, tmp_path):
    dense, sparse = baseline("gpt"), baseline("moe")
    result = megalith("report", dense.folder, sparse.folder, "--output", tmp_path / "new" / "page.html")
    assert result.exit_code == 0
    page = (tmp_path / "new" / "page.html").read_text()
    charts = dict(re.findall(r'alt="Chart of (\w+)" src="data:image/svg\+xml;base64,(.*?)"', page))
    assert {
        "loss",
        "val_loss",
        "lr",
        "grad_norm",
        "tokens_per_second",
        "busiest_expert",
        "expert_load",
    } <= set(charts)
    colours = set(re.findall(r'<i style="background:(#\w+)', page))
    assert len(colours) == 2
    assert all(colour.encode() in base64.b64decode(charts["loss"]) for colour in colours)
    assert cells(page, "Last loss") == [f"{run.column('loss')[-1]:.5g}" for run in (dense, sparse)]
    assert cells(page, "model.moe.num_experts") == ["–", "4"]
    assert cells(page, "optimizer.lr") == ["0.01"]
    assert not re.search(r"<script|https?:|href=", page)


def test_names_stay_text_and_torn_rows_are_left_out(tmp_path):
    rows = [{"step": 1, "loss": 2.0}, {"step": 2, "loss": None, "skipped": True}, {"step": 2, "test_<b>": 1}]
    run = write_run(tmp_path / "<b>&run", rows, ending='{"step": 3, "lo')
    (run / "config.yaml").write_text("log: {file: '<script>${oc.env:HOME}'}")
    result = megalith("report", run, "--output", "-")
    assert "1 damaged row(s), the first at line 4" in result.stderr
    assert not re.search("<b>|<script", result.stdout)
    assert cells(result.stdout, "log.file") == ["&lt;script&gt;${oc.env:HOME}"]
    assert cells(result.stdout, "Skipped steps") == ["1"]


def test_a_long_curve_keeps_its_spikes():
    values = array("d", [1.0] * 100_000)
    values[54_321] = 9
    steps, means, _, greatest = condense(Series(array("d", range(100_000)), values))
    assert (len(steps), greatest.max()) == (400, 9)
    assert means.mean() == pytest.approx(sum(values) / len(values))


def test_expert_load_is_relative_to_an_even_share(tmp_path):
    history = History(
        write_run(tmp_path / "run", [{"step": 1, "expert_load": [[5, 5, 5, 5], [10, 4, 3, 3]]}])
    )
    assert list(history.series["busiest_expert"].values) == [2]


def test_a_folder_that_is_no_run(tmp_path):
    write_run(tmp_path / "empty", [])
    for folder, message in [
        (tmp_path, f"Did you mean {tmp_path}/empty?"),
        (tmp_path / "empty", "has no rows"),
    ]:
        result = megalith("report", folder, "--output", tmp_path / "page.html")
        assert result.exit_code == 2
        assert message in result.stderr
    assert not (tmp_path / "page.html").exists()
