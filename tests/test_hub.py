"""Hub names, against a hub on this machine: what is cached needs no network, and a revision can be pinned."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from megalith.models import (
    GptConfig,
    ModelError,
    build_model,
    load_model,
    read_config,
    read_weights,
    save_hf_model,
    save_model,
)
from megalith.tokenize import TokenizerError, load_tokenizer
from megalith.train import TrainError, convert, train

OLD, NEW = "1" * 40, "2" * 40
REVISIONS = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}
FAILING = {}
"""The status with which the hub answers for a file's name."""


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """The paths that the hub is asked for. It has two commits of the model `lab/tiny`."""
    config, asked = GptConfig(num_layers=1, hidden_size=8, num_heads=1, max_positions=8, vocab_size=8), []
    for seed, commit in enumerate((OLD, NEW)):
        save_model(config, build_model(config, seed=seed).state_dict(), tmp_path / commit)
        (tmp_path / commit / "vocab.txt").write_text(
            "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n" + "a\nb\n"[: 2 + 2 * seed]
        )
        (tmp_path / commit / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            *_, revision, name = self.path.split("/")
            path = tmp_path / REVISIONS.get(revision, "none") / name
            if name in FAILING:
                self.send_error(FAILING[name])
                return b""
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if content else 404)
            if not content:  # With no commit, as from a mirror, so that the cache cannot note the absence.
                self.send_header(
                    "X-Error-Code", "EntryNotFound" if revision in REVISIONS else "RevisionNotFound"
                )
            else:
                self.send_header("X-Repo-Commit", REVISIONS[revision])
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
        yield asked
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "commit"), [("lab/tiny", NEW), ("lab/tiny@v1", OLD), (f"lab/tiny@{OLD}", OLD)]
)
def test_a_revision_is_fetched_once_and_then_needs_no_network(requests, tmp_path, name, commit):
    weights, ids = (
        load_model(tmp_path / commit).state_dict(),
        load_tokenizer(tmp_path / commit).encode("a b A"),
    )
    for is_cached in (False, True):
        requests.clear()
        torch.testing.assert_close(load_model(name).state_dict(), weights)
        assert load_tokenizer(name).encode("a b A") == ids
        assert bool(requests) != is_cached


def test_a_partly_cached_model_is_completed_from_the_same_commit(requests, tmp_path, monkeypatch):
    for file_name in ("config.json", "vocab.txt"):
        huggingface_hub.hf_hub_download("lab/tiny", file_name)
    monkeypatch.setitem(REVISIONS, "main", OLD)
    torch.testing.assert_close(load_model("lab/tiny").state_dict(), load_model(tmp_path / NEW).state_dict())
    assert load_tokenizer("lab/tiny").encode("b A") == load_tokenizer(tmp_path / NEW).encode("b A") == [6, 1]


def test_an_unknown_revision_is_named(requests):
    with pytest.raises(ModelError, match="any @revision"):
        load_model("lab/tiny@v9")
    with pytest.raises(TokenizerError, match=r"lab/tiny@v9 .* offers no"):
        load_tokenizer("lab/tiny@v9")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_hub_error_is_not_an_absent_file(requests, tmp_path, monkeypatch, file):
    config = read_config(tmp_path / NEW)
    save_hf_model(config, read_weights(tmp_path / OLD), tmp_path / NEW, {"eos": 1})
    (tmp_path / NEW / "generation_config.json").write_text('{"eos_token_id": 3}')
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits before it tries again.
    with monkeypatch.context() as failing, pytest.raises(ModelError, match=f"{file} could not .*HTTP 503"):
        failing.setitem(FAILING, file, 503)
        load_model("lab/tiny")
    assert load_model("lab/tiny").config.end_ids == (3,)


def test_an_adapter_is_tied_to_its_bases_commit(requests, tmp_path, monkeypatch):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"text": "a", "label": "x"}\n{"text": "b", "label": "y"}\n')
    data = ["data.kind=classification", f"data.train.files={rows}", "lora.rank=1", "log.tensorboard=false"]
    train(["init_from=lab/tiny", f"run_dir={tmp_path}/run", "duration.steps=1", *data])
    convert(tmp_path / "run", tmp_path / "adapter", to="peft")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("lab/tiny", NEW)
    monkeypatch.setitem(REVISIONS, "main", OLD)
    huggingface_hub.hf_hub_download("lab/tiny", "config.json")  # The cache follows the branch.
    with pytest.raises(TrainError, match="lab/tiny is not the model"):
        convert(tmp_path / "run", tmp_path / "again", to="peft")
    convert(tmp_path / "run", tmp_path / "again", to="peft", base=f"lab/tiny@{NEW}")
    torch.testing.assert_close(
        dict(read_weights(tmp_path / "again")), dict(read_weights(tmp_path / "run/model"))
    )
