"""Fetches a model's files from the Hugging Face hub."""

from pathlib import Path

from ..errors import ModelError


def where_hub_files_are() -> str:
    """Returns where `hub_file` has looked, for a message about a file that it did not find."""
    from huggingface_hub import constants

    return "the cache (HF_HUB_OFFLINE is set)" if constants.HF_HUB_OFFLINE else "the Hugging Face hub"


def hub_file(name: str, revision: str | None, filename: str, *, download: bool) -> Path | None:
    """Returns the cached or downloaded file, or None if the model has no such file.

    A cached file is used without asking the hub for a newer one. Only the hub's own answer shows that a file is
    absent, and any failure to get that answer raises. With HF_HUB_OFFLINE, the cache is all that there is.
    """
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    try:
        found = try_to_load_from_cache(name, filename, revision=revision)
        if found is None and download and not constants.HF_HUB_OFFLINE:
            found = hf_hub_download(name, filename, revision=revision)
        return Path(found) if isinstance(found, str) else None
    except Exception as error:  # The HTTP client, and so its errors, differ between versions of the library.
        # The library wraps whatever it cannot classify, a mirror's plain 404 included.
        cause = error if hasattr(error, "response") else error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status == 404 and not isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
            return None
        fix = (
            "check the spelling, any @revision and your access to it"
            if status in (401, 403, 404)
            else "check the name and the connection, or set HF_HUB_OFFLINE=1 to use only what is cached"
        )
        raise ModelError(
            f"{name} does not exist as a folder, and its {filename} could not be had from the Hugging Face hub "
            f"({f'HTTP {status}' if status else type(cause).__name__}); {fix}"
        ) from None
