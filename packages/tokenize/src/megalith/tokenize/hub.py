"""Finds a tokenizer's files in a folder or on the Hugging Face hub."""

import re
from pathlib import Path

from megalith.tokenize.errors import TokenizerError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w([\w.-]*\w)?(?<!\.json)(?<!\.txt)(?<!\.model)", re.ASCII)


class Repository:
    """A local folder or, where none has that name, a model on the hub. Cached files need no network."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = Path(name).expanduser() if Path(name).expanduser().is_dir() else None
        self._unreachable = False
        if self._folder is None and (not _HUB_NAME.fullmatch(name) or "--" in name or ".." in name):
            raise TokenizerError(f"There is no tokenizer at {name}: no such file or folder.")

    def find(self, *file_names: str) -> Path | None:
        """The first of those files that is there."""
        for file_name in file_names:
            path = self._folder / file_name if self._folder else self._download(file_name)
            if path and path.is_file():
                return path
        return None

    def require(self, file_name: str) -> Path:
        if path := self.find(file_name):
            return path
        raise self.lacks(file_name)

    def lacks(self, what: str) -> TokenizerError:
        if self._folder:
            return TokenizerError(f"The folder {self.name} has no {what}.")
        if self._unreachable:
            return TokenizerError(
                f"{self.name} is not a local path, is not in the Hugging Face cache, and the hub cannot be "
                "reached. Connect, or give the tokenizer's files; `megalith tokenizer train` makes new ones."
            )
        return TokenizerError(
            f"{self.name} is not a local path, and the Hugging Face hub offers no {what} under that name. "
            "Check the spelling; a private or gated model needs `hf auth login`."
        )

    def _download(self, file_name: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub import constants, errors

        if cached := huggingface_hub.try_to_load_from_cache(self.name, file_name):
            return Path(cached) if isinstance(cached, str) else None
        if self._unreachable:
            return None
        try:
            # Ask once first: a download retries for a long time, and reports a missing file as an outage.
            url = huggingface_hub.hf_hub_url(self.name, file_name)
            huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            return Path(huggingface_hub.hf_hub_download(self.name, file_name))
        except errors.HfHubHTTPError as error:
            self._unreachable = error.response.status_code not in (401, 403, 404)
        except PermissionError:
            raise  # The cache folder is read-only, which the error itself says best.
        except Exception:  # Its type depends on the HTTP client of this huggingface_hub version.
            self._unreachable = True
        return None
