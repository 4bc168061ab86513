"""Finds a tokenizer's files in a folder or on the Hugging Face hub."""

import re
from contextlib import suppress
from pathlib import Path

from megalith.tokenize._common.urls import check_local
from megalith.tokenize.errors import TokenizerError, TokenizerHubError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w([\w.-]*\w)?(?<!\.json)(?<!\.txt)(?<!\.model)", re.ASCII)
_REVISION = re.compile(r"\w[\w./-]*", re.ASCII)


class Repository:
    """Finds files in a local folder or, if none has that name, in the hub's model NAME or NAME@REVISION.

    What is in the Hugging Face cache is used as it is, without asking the hub for anything newer. A file counts as
    absent only if the hub says so: any other failure raises.
    """

    def __init__(self, name: str) -> None:
        check_local(name, "A tokenizer", TokenizerError)
        self.name = name
        self._folder = Path(name).expanduser() if Path(name).expanduser().is_dir() else None
        self._repository, _, self._revision = (name if "@" in name else f"{name}@main").partition("@")
        self._snapshot: Path | None = None
        self._absent: set[str] = set()
        is_name = _HUB_NAME.fullmatch(self._repository) and _REVISION.fullmatch(self._revision)
        if self._folder is None and (not is_name or "--" in self._repository or ".." in name):
            raise TokenizerError(f"There is no tokenizer at {name}: no such file or folder.")

    def find(self, *file_names: str, download: bool = True) -> Path | None:
        """Returns the path of the first of these files that exists, or None."""
        for file_name in file_names:
            path = self._folder / file_name if self._folder else self._from_hub(file_name, download)
            if path and path.is_file():
                return path
        return None

    def is_cached(self, file_name: str) -> bool:
        """Returns whether the file, or the fact that there is none, is known without asking the hub."""
        return self._folder is not None or self._from_cache(file_name) is not None

    def require(self, file_name: str) -> Path:
        """Returns the path of a file, and raises if it does not exist."""
        if path := self.find(file_name):
            return path
        raise self.lacks(file_name)

    def lacks(self, what: str) -> TokenizerError:
        """Returns the error that says that this folder or model has no such file."""
        if self._folder:
            return TokenizerError(f"The folder {self.name} has no {what}.")
        return TokenizerError(
            f"{self.name} is not a local path, and the Hugging Face hub offers no {what} under that name. "
            "Check the spelling; a private or gated model needs `hf auth login`."
        )

    def _from_cache(self, file_name: str) -> object:
        """Returns the file's path as a string, a marker if the file is known to be absent, or else None."""
        import huggingface_hub

        return huggingface_hub.try_to_load_from_cache(self._repository, file_name, revision=self._revision)

    def _from_hub(self, file_name: str, download: bool) -> Path | None:
        """Returns a file's path in the hub's cache, after a download if that is needed and allowed, or None."""
        found = self._from_cache(file_name)
        if found is None and download:
            found = self._download(file_name)
        if isinstance(found, str):
            self._snapshot = Path(found).parent
            self._revision = self._snapshot.name  # The other files must be of the same commit.
        self._record_absences()
        return Path(found) if isinstance(found, str) else None

    def _download(self, file_name: str) -> str | None:
        """Downloads a file and returns its path, or None if the hub says that there is no such file."""
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return huggingface_hub.hf_hub_download(self._repository, file_name, revision=self._revision)
        except PermissionError:
            raise  # The cache folder is read-only, which the error itself says best.
        except Exception as error:  # Its type depends on the HTTP client of this huggingface_hub version.
            cause = error if hasattr(error, "response") else error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status != 404 or isinstance(
                cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError
            ):
                raise self._failure(file_name, status, cause) from error
        self._absent.add(file_name)
        return None

    def _failure(self, file_name: str, status: int | None, cause: BaseException) -> TokenizerError:
        """Returns the error to raise for a download that failed with this HTTP status."""
        from huggingface_hub import errors

        if status in (401, 403, 404) and not (self._snapshot or self._absent):
            return self.lacks("tokenizer")  # The name is unknown, or the user has no access to it.
        if isinstance(cause, errors.OfflineModeIsEnabled) and not self._snapshot:
            return TokenizerError(
                f"{self.name} is not a local path, is not in the Hugging Face cache, and the hub cannot be "
                "reached. Connect, or give the tokenizer's files; `megalith tokenizer train` makes new ones."
            )
        failure = f"answered with HTTP {status}" if status else f"cannot be reached ({type(cause).__name__})"
        return TokenizerHubError(
            f"The tokenizer of {self.name} cannot be read whole: {file_name} is not in the Hugging Face cache, and "
            f"the hub {failure}. Try again when the hub answers, or give a folder with the tokenizer's files."
        )

    def _record_absences(self) -> None:
        """Marks absent files in the cache, so that the tokenizer opens offline.

        huggingface_hub does this itself only if the answer names a commit, which a mirror's does not.
        """
        if self._snapshot and self._absent:
            markers = self._snapshot.parents[1] / ".no_exist" / self._snapshot.name
            with suppress(OSError):  # With a read-only cache, the hub is asked again next time.
                markers.mkdir(parents=True, exist_ok=True)
                for file_name in self._absent:
                    (markers / file_name).touch()
            self._absent.clear()
