"""The one way to replace a file."""

import errno
import signal

import pytest

from megalith.eval._common.atomic import replacing


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_write_is_whole_or_leaves_no_trace(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    path.chmod(0o640)
    with pytest.raises(OSError, match="No space") as full, replacing(path) as draft:
        draft.write_text("ne")
        fill_the_disk()
    with pytest.raises(SystemExit, match="143"), replacing(path) as draft:
        draft.write_text("ne")
        signal.raise_signal(signal.SIGTERM)
    assert (full.value.filename, signal.getsignal(signal.SIGTERM)) == (str(path), signal.SIG_DFL)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")

    with replacing(path) as draft:
        draft.write_text("new")
    assert (list(tmp_path.iterdir()), path.read_text(), path.stat().st_mode & 0o777) == ([path], "new", 0o640)
