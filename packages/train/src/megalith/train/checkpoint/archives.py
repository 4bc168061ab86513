"""Writes the .nemo archives that a run asks for. One rank writes them, from files that are already on disk."""

import logging
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from megalith import models
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.outputs import is_foreign_archive, refuse_inputs
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError

logger = logging.getLogger("megalith.train")


def check_archives(config: RunConfig, is_built_in: bool) -> None:
    """Raises if an archive that the settings ask for cannot be written, so that this is known before training."""
    checkpoint = config.checkpoint
    if not checkpoint.nemo_path and checkpoint.save_nemo == "never":
        return
    problem = models.nemo_problem(config.model) if config.model and is_built_in else "NeMo has no such model"
    if problem:
        field = "nemo_path" if checkpoint.nemo_path else "save_nemo"
        raise TrainError(
            f"`checkpoint.{field}` asks for a .nemo archive, but {problem}. Remove the setting; "
            "the model is always exported to model/ in the run folder."
        )
    if checkpoint.nemo_path:
        path = Path(checkpoint.nemo_path).expanduser().absolute()
        refuse_inputs(path, [config.init_from], "`checkpoint.nemo_path`")
        if is_foreign_archive(path):
            raise TrainError(
                f"`checkpoint.nemo_path` is {path}, a model that Megalith did not write; choose another name, or "
                "remove the file."
            )


def after_checkpoint(config: RunConfig, checkpoint: Path) -> None:
    """Writes the run folder's archive from a new checkpoint, if the settings ask for that."""
    if config.checkpoint.save_nemo == "always":
        write_nemo(Pretrained(checkpoint), _in_run_folder(config))


def after_export(config: RunConfig, export: Path) -> None:
    """Writes each archive that the settings ask for from the final model."""
    if config.checkpoint.save_nemo != "never":
        write_nemo(Pretrained(export), _in_run_folder(config))
    if config.checkpoint.nemo_path:
        write_nemo(Pretrained(export), Path(config.checkpoint.nemo_path).expanduser())


def write_nemo(model: Pretrained, path: Path, weights: models.LazyWeights | None = None) -> None:
    """Writes a model, or these weights of it, as a .nemo archive with its tokenizer. It appears atomically."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_text_handling(Path(folder))
        packed = {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir())}
    tokenizer = model.find_tokenizer()
    section = _tokenizer_section(tokenizer, packed) if tokenizer else None
    models.save_nemo_model(model.config(), weights or model.weights(), path, packed, section)


def _tokenizer_section(tokenizer: Tokenizer, files: Collection[str]) -> dict[str, Any] | None:
    """Returns the `tokenizer` section of NeMo's config for the packed files, or None if NeMo cannot read them."""
    if "tokenizer.model" in files:
        sentinels = tokenizer.sentinel_ids
        return {
            "library": "sentencepiece",
            "model": "tokenizer.model",
            "num_sentinel_tokens": len(sentinels),
            "add_sentinel_tokens_first": bool(sentinels)
            and (tokenizer.cls_id is None or tokenizer.cls_id > sentinels[0]),
            "add_sentinel_tokens_in_reverse_order": list(sentinels) != sorted(sentinels),
        }
    # These vocabularies already hold any sentinels.
    section = {"library": "megatron", "num_sentinel_tokens": 0}
    if "merges.txt" in files:
        return section | {"type": "GPT2BPETokenizer", "vocab_file": "vocab.json", "merge_file": "merges.txt"}
    if "vocab.txt" in files:
        is_cased = tokenizer.encode("A THE") != tokenizer.encode("a the")
        return section | {
            "type": "BertWordPieceCase" if is_cased else "BertWordPieceLowerCase",
            "vocab_file": "vocab.txt",
        }
    logger.warning("NeMo cannot read the packed tokenizer.json; there, name the tokenizer in the config.")
    return None


def _in_run_folder(config: RunConfig) -> Path:
    return Path(config.run_dir, "checkpoints", f"{config.checkpoint.nemo_name}.nemo")
