"""The type of a file's name."""

import os

StrPath = str | os.PathLike[str]
