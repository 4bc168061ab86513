"""Finds the configs that are installed with Megalith, by their names."""

import logging
import os
from pathlib import Path

from megalith.train.errors import TrainError

logger = logging.getLogger("megalith.train")

_FOLDER = Path(__file__).parent.parent / "configs"


def settings_file(word: str) -> Path:
    """Returns the file that the first word of a command names: the user's own, or else a shipped config."""
    path, exists = Path(word), os.path.exists(word)  # noqa: PTH110  Never raises.
    if exists and not path.is_dir():
        return path
    shipped = {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}
    if found := shipped.get(word.removesuffix(".yaml")):
        if word != found.stem:
            logger.info(f"There is no {word} here, so the shipped config {found.stem} is used.")
        return found
    if not exists and path.stem in shipped:
        raise TrainError(
            f"there is no file {word}. For the shipped config, give its name alone: {path.stem}."
        )
    if not exists and path.name == word and path.suffix not in (".yaml", ".yml"):
        raise TrainError(
            f"cannot read the settings in {word}: it is neither a file nor one of the shipped configs, which are "
            f"{', '.join(shipped)}."
        )
    return path
