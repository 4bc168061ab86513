"""Replaces a file or a folder in one step, so that a reader never sees a partial one."""

import errno
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yields a hidden name for a file or a folder, which becomes `path` if the block succeeds.

    It takes the permissions of what it replaces. A folder that has content is never replaced: that raises OSError.
    The hidden name is beside `path`, or in the folder `drafts`, which must be on the same disk.
    """
    hidden = f".{path.name[:40]}."
    try:
        with ExitStack() as stack:
            is_main = threading.current_thread() is threading.main_thread()
            # SIGTERM's default action would end the process without removing the draft.
            if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
            path.parent.mkdir(parents=True, exist_ok=True)
            mode = path.stat().st_mode if path.exists() else None
            draft = Path(
                stack.enter_context(tempfile.TemporaryDirectory(".partial", hidden, drafts or path.parent)),
                "new",
            )
            yield draft
            for written in (*draft.rglob("*"), draft):
                _sync(written)
            if mode is not None:
                draft.chmod(mode)
            draft.replace(path)
            _sync(path.parent)
    except OSError as error:
        if error.filename is None or hidden in str(error.filename):  # A failed write names no file.
            raise OSError(error.errno, error.strerror or str(error), str(path)) from error
        raise


def _sync(path: Path) -> None:
    """Waits until a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Many network and FUSE file systems cannot sync a folder.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)
