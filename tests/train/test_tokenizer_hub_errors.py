"""A model whose tokenizer the hub fails to send is not taken for one that has none."""

from tests.support import megalith
from tests.test_hub import FAILING, requests  # noqa: F401  It is a fixture.


def test_convert_stops(requests, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits before it tries again.
    monkeypatch.setitem(FAILING, "vocab.txt", 503)
    result = megalith("convert", "lab/tiny", tmp_path / "out")
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False) and "HTTP 503" in result.stderr
