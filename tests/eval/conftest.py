import json
from pathlib import Path

import pytest

from tests.indexed_data.conftest import without_fsync  # noqa: F401 (it is used automatically)
from tests.support import megalith


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Writes `files` (text, bytes, or a list of JSON Lines rows) and runs the command beside them."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, files=None, stdin=None):
        for name, content in (files or {}).items():
            if isinstance(content, list):
                content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return megalith("eval", *arguments.split(), stdin=stdin)

    return run


@pytest.fixture
def report(run):
    """Like `run`, for a command that must succeed: its JSON output, with standard error as "stderr"."""

    def report(arguments, files=None, stdin=None):
        result = run(f"{arguments} --json", files, stdin)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout, parse_constant=pytest.fail) | {"stderr": result.stderr}

    return report
