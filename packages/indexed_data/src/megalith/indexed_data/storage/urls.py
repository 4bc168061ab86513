"""Reads and writes object storage through fsspec, with retries, and keeps credentials out of every message."""

import errno
import io
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from megalith.indexed_data.errors import DataError

logger = logging.getLogger(__name__)

OUTAGE_SECONDS = 900.0
"""How long work that is under way waits for a store. It is less than the time for which ranks wait for each other."""

_URL = re.compile(r"[a-zA-Z][\w+]+://")
_WITH_CREDENTIALS = re.compile(
    r"://([^\s/:@'\",]*:[^\s@'\",]*@|[^\s?'\"]*\?(\S*&)?[\w-]*(sig|token|key|credential)[\w-]*=)",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD")
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")
_LASTING_ERRORS = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_LONGEST_PAUSE = 30.0
_ANSWER_SECONDS = 30.0  # By itself, s3fs waits six minutes for a server that is silent.
_STREAM_BYTES = 1 << 23

T = TypeVar("T")


class OutageError(DataError):
    """Reports that a store did not answer. Trying again later may help."""


class ObjectInfo(NamedTuple):
    """Describes one object in a store."""

    size: int
    version: str
    """A text that changes when the object is replaced."""


def is_url(name: object) -> bool:
    """Returns whether a name starts with a protocol, such as s3://."""
    return isinstance(name, str) and _URL.match(name) is not None


def check_no_credentials(text: str) -> None:
    """Raises if a text has a URL with a password or a signature in it. The message does not repeat the URL."""
    if _WITH_CREDENTIALS.search(text):
        raise DataError(
            "A URL has credentials in it, which configs and logs would then show. Remove them, and set them in the "
            "environment, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY do for S3."
        )


@dataclass(frozen=True)
class Url:
    """An object, a folder of objects or a glob pattern, in any store that fsspec knows. A local path is one too.

    A request that fails for lack of an answer is repeated for `patience` seconds, and then raises `OutageError`.
    """

    text: str
    patience: float = 0.0

    def __post_init__(self) -> None:
        check_no_credentials(self.text)

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return replace(self, text=f"{self.text.rstrip('/')}/{name}")

    def info(self) -> ObjectInfo | None:
        """Returns the object's size and version, or None if there is no such object."""
        details = self._request(_details, if_absent={"type": None})
        return _info(details) if details["type"] == "file" else None

    def check_bucket(self) -> None:
        """Raises if the store says that this URL's bucket does not exist. A folder on a disk has none."""

        def look(store: Any, path: str) -> None:
            if not getattr(store, "local_file", False):
                with suppress(PermissionError):  # Credentials may be valid for one folder only.
                    _details(store, path.partition("/")[0])

        self._request(look)

    def objects(self) -> dict[str, ObjectInfo]:
        """Returns the objects at any depth of this folder, by their names relative to it."""

        def find(store: Any, path: str) -> dict[str, ObjectInfo]:
            """Lists the files below `path`, by their names relative to it."""
            folder = path.rstrip("/") + "/"
            found = store.find(path, detail=True).items()
            return {
                name.removeprefix(folder): _info(details)
                for name, details in found
                # An object's name may be any text, but must not lead out of the folder that it is downloaded to.
                if name.startswith(folder)
                and details["type"] == "file"
                and not {"", ".."} & set(name.removeprefix(folder).split("/"))
            }

        return self._request(find, if_absent={})

    def matches(self) -> dict[str, ObjectInfo]:
        """Returns the objects that match this glob pattern, by their URLs in sorted order."""

        def glob(store: Any, path: str) -> dict[str, ObjectInfo]:
            found = sorted(store.glob(path, detail=True).items())
            return {store.unstrip_protocol(name): _info(one) for name, one in found if one["type"] == "file"}

        return self._request(glob, if_absent={})

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        """Returns a range of the object's bytes, by default all of them."""
        return self._request(lambda store, path: store.cat_file(path, start=start, end=stop), lists=False)

    def open(self, size: int) -> BinaryIO:
        """Opens an object of this size for reading. The stream can seek, and it outlasts an outage."""
        return io.BufferedReader(_Stream(replace(self, patience=OUTAGE_SECONDS), size), _STREAM_BYTES)

    def download(self, file: Path) -> None:
        """Copies the object to a local file."""
        file.parent.mkdir(parents=True, exist_ok=True)
        self._request(lambda store, path: store.get_file(path, str(file)))

    def upload(self, file: Path) -> None:
        """Copies a local file to this object."""
        self._request(lambda store, path: _with_folder(store, path).put_file(str(file), path))

    def write(self, content: bytes) -> None:
        """Replaces the object with these bytes."""
        self._request(lambda store, path: _with_folder(store, path).pipe_file(path, content))

    def remove(self) -> None:
        """Deletes the object, if it exists. On a disk, the folders that this leaves empty go too."""

        def remove(store: Any, path: str) -> None:
            store.rm_file(path)
            if getattr(store, "local_file", False):
                with suppress(OSError):
                    os.removedirs(Path(path).parent)

        self._request(remove, if_absent=False)

    def _request(self, action: Callable[[Any, str], T], *, if_absent: Any = None, lists: bool = True) -> T:
        """Returns `action(file system, path)`, or `if_absent`, if that is given and the object does not exist.

        With `lists`, the listings that fsspec has kept are dropped first, since other machines write too.
        """
        store, path = self._file_system()
        deadline, pause = time.monotonic() + self.patience, 0.5
        while True:
            try:
                if lists:
                    store.invalidate_cache()
                return action(store, path)
            except Exception as error:  # Each store has error types of its own.
                if isinstance(error, FileNotFoundError) and if_absent is not None:
                    return if_absent
                problem = self._explain(error)
            if not isinstance(problem, OutageError) or time.monotonic() + pause > deadline:
                raise problem
            if pause < 1:
                logger.warning(f"{problem} It is tried again for {self.patience / 60:.0f} minutes.")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _file_system(self) -> tuple[Any, str]:
        """Returns fsspec's file system for this URL, and the path within it."""
        import fsspec

        try:
            return fsspec.core.url_to_fs(self.text)
        except ImportError as error:
            advice = "Install Megalith's s3 extra, or s3fs" if self.text.startswith("s3") else error
            raise DataError(f"{self} needs a package that is not installed. {advice}.") from None
        except ValueError as error:
            raise DataError(f"{self} is no URL that fsspec can open ({error}).") from None

    def _explain(self, error: Exception) -> DataError:
        """Returns the error to report for a request that failed."""
        reason = _without_secrets(str(error) or type(error).__name__).rstrip(".")
        if isinstance(error, FileNotFoundError):
            return DataError(f"{self} or its bucket does not exist ({reason}). Check the URL.")
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            return DataError(
                f"Access to {self} was refused ({reason}). Check the credentials in the environment, such as "
                "AWS_ACCESS_KEY_ID or AWS_PROFILE."
            )
        if isinstance(error, TypeError | ValueError) or getattr(error, "errno", None) in _LASTING_ERRORS:
            return DataError(f"A request for {self} has failed ({reason}).")
        return OutageError(
            f"{self} cannot be reached ({'no answer' if isinstance(error, TimeoutError) else reason})."
        )


class _Stream(io.RawIOBase):
    """Reads an object with one request for each range, so that each can be retried."""

    def __init__(self, url: Url, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        data = self._url.read(self._position, stop) if stop > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _details(store: Any, path: str) -> dict[str, Any]:
    """Returns what a store knows of a path. Those that can limit their wait for the answer do so."""
    return store.info(path, timeout=_ANSWER_SECONDS) if store.async_impl else store.info(path)


def _with_folder(store: Any, path: str) -> Any:
    """Returns the file system, after making the folder of a path if it is a disk. Object stores have no folders."""
    if getattr(store, "local_file", False):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    return store


def _info(details: dict[str, Any]) -> ObjectInfo:
    """Returns an object's size and version from the details that fsspec gives."""
    # An ETag alone comes back with a restored object, and so would blocks that were cached while it was another.
    return ObjectInfo(details["size"], " ".join(str(details[key]) for key in _VERSION_KEYS if key in details))


def _without_secrets(text: str) -> str:
    """Hides the passwords and queries of URLs in a store's own message, and any secret from the environment."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= 6:
            text = text.replace(value, "***")
    return re.sub(r"(?<=://)[^/\s]*@|\?[^\s\"']+", "", text)
