"""--per-example replaces earlier outputs, and nothing that a user would miss."""

import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROW = '{"pred": "x", "label": "x"}\n'
FILES = {"p.jsonl": ROW, "r.jsonl": ROW, "c.jsonl": ROW}
MODULE = [sys.executable, "-B", "-m", "megalith.eval"]  # Bytecode would meet the limit on file size too.


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("name", FILES)
def test_an_input_is_not_replaced_through_a_link(run, name, link):
    run("p.jsonl", FILES)
    link(Path("out"), name)
    result = run("p.jsonl --references r.jsonl --compare c.jsonl --per-example out")
    assert result.exit_code == 2
    assert f"--per-example out is an input ({name})" in result.stderr
    assert Path("out").read_text() == ROW


def test_redirected_standard_input_is_not_replaced(tmp_path):
    (path := tmp_path / "p.jsonl").write_text(ROW)
    with path.open() as stdin:
        result = subprocess.run(
            [*MODULE, "-", "--per-example", path], stdin=stdin, capture_output=True, timeout=60
        )
    assert (result.returncode, path.read_text()) == (2, ROW)


@pytest.mark.parametrize(
    ("name", "beside"),
    [
        ("run/metrics.jsonl", []),
        ("run/notes/mine.jsonl", ["metrics.jsonl"]),
        ("run/state", ["checkpoint.json"]),
        ("run/vocab.txt", ["megalith_tokenizer.json"]),
        ("run/vocab.txt", ["tokenizer_config.json"]),
        ("run/config.json", ["a.safetensors"]),
        ("run/README.md", ["config.json", "pytorch_model.bin"]),
        *((f"run/a.{suffix}", []) for suffix in ("nemo", "ckpt", "safetensors", "bin", "idx", "hdf5")),
    ],
)
def test_a_run_or_a_model_keeps_its_files(run, report, name, beside):
    Path(name).parent.mkdir(parents=True)
    Path("link").symlink_to(name)
    files = FILES | {name: ROW} | {f"run/{other}": "{}" for other in beside}
    for output in (name, "link"):
        assert run(f"p.jsonl --per-example {output}", files).exit_code == 2
        assert Path(name).read_text() == ROW
    report(f"p.jsonl --per-example {name}", {name: ""})
    report(f"p.jsonl --per-example {name}")


def test_a_model_whose_files_are_links_keeps_them(run):
    Path("model.safetensors").symlink_to("blob")
    assert run("p.jsonl --per-example model.safetensors", FILES | {"blob": "weights"}).exit_code == 2


def test_a_replaced_file_keeps_its_permissions_and_its_link(report):
    Path("link").symlink_to("out")
    Path("out").touch(0o600)
    report("p.jsonl --per-example link", FILES | {"out": "old"})
    assert Path("link").is_symlink()
    assert Path("out").read_text().startswith('{"example": 1')
    assert Path("out").stat().st_mode & 0o777 == 0o600


def test_a_failed_write_is_named_and_keeps_the_old_file(tmp_path):
    (tmp_path / "out").write_text("old")
    result = subprocess.run(
        [*MODULE, "-", "--per-example", "out"],
        input=ROW * 9,
        cwd=tmp_path,
        text=True,
        capture_output=True,
        timeout=60,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert (result.returncode, result.stderr) == (
        2,
        "Error: --per-example out cannot be written: File too large\n",
    )
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "old"}


def test_sigterm_leaves_nothing(tmp_path):
    with subprocess.Popen(
        [*MODULE, "-", "--per-example", tmp_path / "out"], stdin=subprocess.PIPE
    ) as process:
        process.stdin.write(ROW.encode() * 3)
        process.stdin.flush()
        while not any(tmp_path.glob(".*/*")) and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert not any(tmp_path.iterdir())
