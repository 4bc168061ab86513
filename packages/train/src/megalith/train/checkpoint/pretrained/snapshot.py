"""A view of a checkpoint or an export that stays readable while its run deletes or replaces the files."""

import errno
import os
import resource
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import TYPE_CHECKING

from megalith.models import LazyTensor, LazyWeights
from megalith.train.errors import TrainError

if TYPE_CHECKING:
    from torch import Tensor


class Snapshot:
    """Keeps a temporary folder of links to a folder's files as they are now, for as long as this object lives.

    On Linux each link leads to an open descriptor, which keeps a deleted file readable. So nothing is copied, the run
    folder may be read-only, and a killed reader pins no disk space. Raises FileNotFoundError if the files have gone.
    """

    def __init__(self, source: Path) -> None:
        self._source, self.path = source, Path(tempfile.mkdtemp(prefix="megalith-"))
        self._descriptors: list[int] = []
        # Unlike weakref's, this finalizer also runs when a rank ends, and never in a forked loader process.
        Finalize(self, _release, (self.path, self._descriptors), exitpriority=0)
        identity = source.stat().st_ino
        for entry in source.iterdir():
            if entry.name == "frozen" and entry.is_dir():
                (self.path / entry.name).mkdir()
                for file in entry.iterdir():
                    self._hold(file)
            elif not entry.name.startswith(".") or entry.name == ".metadata":  # The others are drafts.
                self._hold(entry)
        if source.stat().st_ino != identity:
            raise FileNotFoundError(errno.ENOENT, "It was replaced while it was opened", str(source))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Makes an error in the block name the folder that the user knows, and say if that has been deleted."""
        try:
            yield
        except Exception as error:
            if not (getattr(error, "is_user_error", False) or isinstance(error, OSError)):
                raise
            if not self._source.exists():  # Some network file systems do not keep an open file.
                raise TrainError(
                    f"{self._source} was deleted while it was read, since its run is still training. Try again, or "
                    "keep more checkpoints with `checkpoint.keep`."
                ) from error
            error.args = tuple(self.renamed(one) if isinstance(one, str) else one for one in error.args)
            raise

    def renamed(self, message: str) -> str:
        """Returns the message with the original folder's path in place of the snapshot's."""
        return message.replace(str(self.path), str(self._source))

    def holding(self, weights: LazyWeights) -> LazyWeights:
        """Returns the same weights, which keep this snapshot alive for as long as they exist."""
        return LazyWeights(
            {name: LazyTensor(one.shape, partial(self._read, one)) for name, one in weights.tensors.items()}
        )

    def _read(self, tensor: LazyTensor) -> "Tensor":
        with self.reading():
            return tensor.read()

    def _hold(self, file: Path) -> None:
        """Adds a link that keeps the file readable after it is deleted, as far as the system allows."""
        link = self.path / file.relative_to(self._source)
        try:
            if not file.is_file():
                link.symlink_to(file.absolute())
            elif (table := Path(f"/proc/{os.getpid()}/fd")).is_dir():
                self._descriptors.append(_open(file))
                link.symlink_to(table / str(self._descriptors[-1]))
            else:
                link.hardlink_to(file)
        except FileNotFoundError:
            raise
        except OSError:  # It cannot be held, so it is read where it is.
            link.symlink_to(file.absolute())


def _open(file: Path) -> int:
    """Opens a file descriptor, and raises the limit on open files if need be: a checkpoint has a file for each rank."""
    descriptor = os.open(file, os.O_RDONLY)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor > soft // 2 > 0:
        if soft == hard:  # The rest of the program needs descriptors too.
            os.close(descriptor)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard) if hard > 0 else 2 * soft, hard))
    return descriptor


def _release(folder: Path, descriptors: list[int]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for descriptor in descriptors:
        os.close(descriptor)
