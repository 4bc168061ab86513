"""Downloads a model from object storage into the user's cache."""

import hashlib
import logging
from pathlib import Path

from megalith.indexed_data import Url, user_cache
from megalith.train._common.atomic import replacing
from megalith.train.checkpoint.exports import EXPORT
from megalith.train.checkpoint.mirror import MirrorContents, one_at_a_time
from megalith.train.errors import TrainError

logger = logging.getLogger("megalith.train")


def download_model(source: str) -> Path:
    """Returns a local copy of a file or a folder. Each version of it is downloaded once.

    Of a run or its mirror, it takes only the export and the newest checkpoint.
    """
    url, name = Url(source), source.rstrip("/").rpartition("/")[2]
    info = url.info()
    objects = {"": info} if info else url.objects()
    if not objects:
        raise TrainError(f"there is no model at {url}; check the URL.")
    if not info and (checkpoints := MirrorContents(source, Path()).checkpoints):
        wanted = (f"{EXPORT}/", f"checkpoints/{checkpoints[-1].path.name}/")
        objects = {file: one for file, one in objects.items() if file.startswith(wanted)}
    version = hashlib.sha256(repr((source, sorted(objects.items()))).encode()).hexdigest()[:32]
    folder = user_cache("models") / version
    if folder.exists():
        return folder / name
    with one_at_a_time(folder.with_name(f".{version}.lock")):
        if not folder.exists():
            logger.info(f"Downloading {sum(one.size for one in objects.values()) / 1e6:,.0f} MB from {url}.")
            try:
                with replacing(folder) as draft:
                    for file in objects:
                        (url / file if file else url).download(draft / name / file)
            except OSError:
                if not folder.is_dir():  # Otherwise another process was first.
                    raise
    return folder / name
