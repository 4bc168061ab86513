"""A damaged or oversized prediction file gives a clear error, or changes only the rows that were hit."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalith.eval import EvalError, score_file
from tests.damage import damaged

ROWS = [
    {"id": f"q{n}", "pred": f"the {word} keeper", "label": f"{word} keeper"}
    for n, word in enumerate(["öld", "new", "tall"] * 3)
]
FILES = {
    "p.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "p.json": json.dumps(ROWS, indent=1),
    "p.csv": "id,pred,label\n" + "".join(",".join(row.values()) + "\n" for row in ROWS),
}
PATCHES = st.binary(min_size=1, max_size=4) | st.sampled_from([bytes([c]) for c in b'"\n\r,{}[]:\\\0'])


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=100)
@given(data=st.data())
def test_damage_is_named_or_stays_in_its_row(tmp_path_factory, name, data):
    whole, path = FILES[name].encode(), tmp_path_factory.getbasetemp() / name
    path.write_bytes(content := data.draw(damaged(whole, PATCHES)))
    try:
        scores = score_file(str(path))
    except EvalError as error:
        assert name in str(error)
        return
    right = round(scores["exact_match"] * scores["total"] / 100)
    if whole.startswith(content):  # A file of lines does not say how many it should have.
        assert right >= scores["total"] - 1
    else:
        assert scores["total"] == len(ROWS)
        assert right >= len(ROWS) - 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", "x" * 200_001, "line 1: a line, a document or a JSON object may have 200,000 characters"),
        (
            "p.jsonl",
            FILES["p.jsonl"] + "x" * 200_001,
            "line 10: a line, a document or a JSON object may have 200,000 characters",
        ),
        ("p.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=["first line", "later line", "nesting"],
)
def test_limits(run, monkeypatch, name, content, message):
    monkeypatch.setattr("megalith.eval._common.text_files.LONGEST_LINE", 200_000)
    result = run(name, {name: content})
    assert result.exit_code == 2
    assert message in result.stderr
