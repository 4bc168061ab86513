"""Refuses a URL where only a disk will do."""

import re

from .errors import FormatError

_URL_OR_ITS_PATH = re.compile(r"([a-zA-Z][\w+]+):/")  # `Path` makes one slash of the two.


def check_local(name: object, subject: str, error_type: type[Exception] = FormatError) -> None:
    """Raises if a name is a URL. The message does not repeat it, since it may have a password."""
    if found := _URL_OR_ITS_PATH.match(str(name)):
        raise error_type(
            f"{subject} must be on a local or mounted disk, and {found[1]}://... is a URL. Name a path, and copy the "
            "files from or to the store yourself."
        )
