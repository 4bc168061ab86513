"""Only the hub's word that a file does not exist makes it absent. The hub here is a server on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from megalith.tokenize import TokenizerError, TokenizerHubError, load_tokenizer

FILES = {
    "vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nparis\nParis\n",
    "config.json": json.dumps({"model_type": "bert"}),
    "tokenizer_config.json": json.dumps({"do_lower_case": False}),
}


@pytest.fixture
def statuses(tmp_path, monkeypatch):
    """The HTTP status, by file name, that the hub gives in place of its usual answer."""
    statuses = {}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            status = statuses.get(name, 200 if name in FILES else 404)
            content = FILES[name].encode() if status == 200 else b""
            self.send_response(status)
            if status == 404:  # With no commit, as from a mirror.
                self.send_header("X-Error-Code", "EntryNotFound")
            else:
                self.send_header("X-Repo-Commit", "1" * 40)
                self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its retries.
        yield statuses
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("megalith_tokenizer.json", 500),
        ("tokenizer.json", 403),
        ("chat_template.jinja", 429),
        ("added_tokens.json", 401),
        ("tokenizer_config.json", 503),
    ],
)
def test_a_failure_stops_the_reading_and_leaves_no_wrong_cache(statuses, monkeypatch, name, status):
    statuses[name] = status
    with pytest.raises(TokenizerHubError, match=f"{name} .* HTTP {status}"):
        load_tokenizer("lab/cased")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(TokenizerError, match="cannot be reached"):
            load_tokenizer("lab/cased")
    statuses.clear()
    assert load_tokenizer("lab/cased").encode("Paris") == [6]


def test_a_tokenizer_that_has_no_config_opens_offline_once_it_was_fetched(statuses, monkeypatch):
    statuses["tokenizer_config.json"] = 404
    assert load_tokenizer("lab/uncased").encode("Paris") == [5]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_tokenizer("lab/uncased").encode("Paris") == [5]


def test_a_name_without_access_is_no_failure_of_the_hub(statuses):
    statuses["megalith_tokenizer.json"] = 401
    with pytest.raises(TokenizerError, match="hf auth login") as error:
        load_tokenizer("lab/private")
    assert not isinstance(error.value, TokenizerHubError)
