"""Writes any model that can be read as one of our folders, a Hugging Face folder, a .nemo archive or an adapter."""

import logging
from pathlib import Path
from typing import Literal, get_args

from megalith import models
from megalith.tokenize import TokenizerError, save_none_for_transformers
from megalith.train.errors import TrainError
from megalith.train.storage.archives import write_nemo
from megalith.train.storage.atomic import replacing
from megalith.train.storage.exports import EXPORT, has_export, naming, write_record
from megalith.train.storage.pretrained import Pretrained

logger = logging.getLogger("megalith.train")

Format = Literal["megalith", "hf", "nemo", "peft"]


def convert(
    source: str | Path,
    destination: str | Path,
    *,
    to: Format | None = None,
    hparams: str | Path | None = None,
    tokenizer: str | Path | None = None,
) -> None:
    """Runs what `megalith convert` would. The destination must be new, and appears only when it is complete.

    Without `to`, a name that ends in .nemo gets an archive, and any other a Megalith folder. LoRA is merged,
    except with peft.
    """
    path = Path(destination).expanduser().resolve()
    to = to or ("nemo" if path.suffix == ".nemo" else "megalith")
    if to not in get_args(Format):
        raise TrainError(f"cannot convert to {to!r}; choose megalith, hf, nemo or peft.")
    if (to == "nemo") != (path.suffix == ".nemo"):
        raise TrainError(f"a NeMo archive's name ends in .nemo, and no other's does; rename {destination}.")
    if path.exists() and (to == "nemo" or not path.is_dir() or any(path.iterdir()) or path == Path.cwd()):
        raise TrainError(f"{destination} exists already; choose a new name, or remove it.")
    model = Pretrained(source, hparams, tokenizer=tokenizer)
    config = model.config()
    checks = {"hf": models.hf_problem, "peft": models.hf_problem, "nemo": models.nemo_problem}
    if problem := to in checks and checks[to](config):
        raise TrainError(f"{source} cannot be converted: {problem}.")
    if model.find_tokenizer():
        model.check_tokenizer_fits()
    if to == "nemo":
        write_nemo(model, path)
    elif to == "peft":
        _write_adapter(model, config, path, source)
    else:
        _write_folder(model, config, path, to)
    _warn_unless_tokenizer(model)
    logger.info(model.statement(config) or "Not carried over: any optimizer state and data position.")


def _write_folder(model: Pretrained, config: models.ModelConfig, path: Path, to: Format) -> None:
    weights = model.weights()
    models.check_weights(config, weights)
    with replacing(path) as draft, naming(path):
        if to == "hf":
            ids = {
                role: getattr(model.find_tokenizer(), f"{role}_id", None)
                for role in ("bos", "eos", "eod", "pad")
            }
            models.save_hf_model(config, weights, draft, ids)
            _save_tokenizer_for_transformers(model, config, draft)
        else:
            models.save_model(config, weights, draft)
            model.save_text_handling(draft)
            if (identity := model.identity()).keys() - {"tokenizer"}:  # The tokenizer speaks for itself.
                write_record(draft, identity)


def _write_adapter(model: Pretrained, config: models.ModelConfig, path: Path, source: str | Path) -> None:
    if (adapter := model.adapter()) is None:
        raise TrainError(
            f"{source} has no adapter to write: give the folder, a checkpoint or the export of a run with LoRA, or "
            "convert to hf."
        )
    lora, base, revision = adapter.config, adapter.base, ""
    if base and has_export(Path(base)):
        base = str(Path(base, EXPORT))
    elif base and not Path(base).exists():
        base, _, revision = base.partition("@")
    with replacing(path) as draft, naming(path):
        models.save_peft_adapter(
            config,
            model.weights(),
            adapter.weights,
            draft,
            base=base,
            revision=revision or None,
            alpha=lora.alpha,
            dropout=lora.dropout,
        )
        _save_tokenizer_for_transformers(model, config, draft)
    if problem := _base_problem(adapter.base, config):
        logger.warning(f"peft cannot load the adapter's base as it stands: {problem}")


def _base_problem(base: str | None, config: models.ModelConfig) -> str | None:
    if base is None:
        return "the run started from random weights. Convert it to hf instead."
    if not Path(base).exists():
        return None
    if not _is_for_transformers(Path(base)):
        return f"convert {base} to hf, and name that as base_model_name_or_path in adapter_config.json."
    if (rows := models.read_config(base).vocab_size) != config.vocab_size:
        return f"it has {rows:,} tokens, and the run added more. Convert the run to hf instead."
    return None


def _is_for_transformers(folder: Path) -> bool:
    return (folder / "config.json").is_file() and b"megalith_format" not in (
        folder / "config.json"
    ).read_bytes()


def _warn_unless_tokenizer(model: Pretrained) -> None:
    try:
        model.tokenizer()
    except TokenizerError as error:
        padding = ", and keeps any padding of its vocabulary" if model.is_padded() else ""
        logger.warning(
            f"{error} The model is written without a tokenizer{padding}; name one with --tokenizer."
        )


def _save_tokenizer_for_transformers(model: Pretrained, config: models.ModelConfig, folder: Path) -> None:
    """There, it frames a text as training did."""
    if not (tokenizer := model.find_tokenizer()):
        save_none_for_transformers(folder)
        return
    prompts, head = model.prompts(), getattr(config, "head", None)
    try:
        tokenizer.save_for_transformers(
            folder,
            max_length=config.position_limit or (prompts.max_length if prompts else None),
            encoder=not config.has_decoder,
            token_types=getattr(config, "token_types", 0) > 1,
            around=(prompts.before, prompts.after) if prompts else None,
            by_word=head is not None and head.kind == "tagging",
        )
    except TokenizerError as error:
        save_none_for_transformers(folder)
        logger.warning(
            f"{error} The model is written without a tokenizer, and AutoTokenizer will refuse the folder."
        )
