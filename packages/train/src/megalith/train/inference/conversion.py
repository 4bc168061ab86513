"""Writes any model that can be read as one of our folders, a Hugging Face folder, a .nemo archive or an adapter."""

import logging
from pathlib import Path
from typing import Literal, get_args

import torch

from megalith import models
from megalith.tokenize import TokenizerError, save_none_for_transformers
from megalith.train._common.atomic import replacing
from megalith.train.checkpoint.adapters import resolved
from megalith.train.checkpoint.archives import write_nemo
from megalith.train.checkpoint.destinations import check_destination
from megalith.train.checkpoint.exports import naming, write_record
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.checkpoint.prompts import classifier_pad_id, end_ids
from megalith.train.errors import TrainError
from megalith.train.inference.devices import choose_dtype

logger = logging.getLogger("megalith.train")

Format = Literal["megalith", "hf", "nemo", "peft"]


def convert(
    source: str | Path,
    destination: str | Path,
    *,
    to: Format | None = None,
    hparams: str | Path | None = None,
    tokenizer: str | Path | None = None,
    base: str | Path | None = None,
    dtype: str | None = None,
) -> None:
    """Writes a model in another format, as `megalith convert` does. The destination must be new.

    The destination appears only when it is complete. Without `to`, a name that ends in .nemo gets an archive, and any
    other a Megalith folder. LoRA is merged into the weights, unless `to` is "peft". Then `base` may say where the
    model that the run started from is now. `dtype` is "fp32", "bf16" or "fp16"; without it, no weight is rounded.
    """
    path = Path(destination).expanduser().resolve()
    to = to or ("nemo" if path.suffix == ".nemo" else "megalith")
    if to not in get_args(Format):
        raise TrainError(f"cannot convert to {to!r}; choose megalith, hf, nemo or peft.")
    if base is not None and to != "peft":
        raise TrainError("--base names an adapter's base, and is only for --to peft; leave it out.")
    if dtype is not None and to == "peft":
        raise TrainError("--dtype is for whole models, and an adapter is written in fp32; leave it out.")
    wanted = None if dtype is None else choose_dtype(dtype)
    check_destination(destination, path, to)
    model = Pretrained(source, hparams, tokenizer=tokenizer)
    model.refuse_unread_modules()
    config = model.config()
    checks = {"hf": models.hf_problem, "peft": models.hf_problem, "nemo": models.nemo_problem}
    if problem := to in checks and checks[to](config):
        raise TrainError(f"{source} cannot be converted: {problem}.")
    if model.find_tokenizer():
        model.check_tokenizer_fits()
    weights = model.weights()
    models.check_weights(config, weights)
    left_out = model.left_out(weights)
    if dtype is None and to != "peft" and _has_merged_adapter(model):
        wanted = torch.float32  # The base's type would round much of the update away.
    if to in ("megalith", "nemo"):
        own = wanted or weights["embedding.weight"].dtype
        weights = models.LazyWeights(models.in_dtype(weights.tensors, own, rounds=wanted is not None))
    if to == "nemo":
        write_nemo(model, path, weights)
    elif to == "peft":
        _write_adapter(model, weights, path, source, base)
    else:
        _write_folder(model, weights, path, to, wanted)
    if left_out:
        logger.warning(f"The model does not use these weights of {source}, so they are left out: {left_out}.")
    _warn_unless_tokenizer(model)
    logger.info(model.statement(config) or "Not carried over: any optimizer state and data position.")


def _has_merged_adapter(model: Pretrained) -> bool:
    return bool(model.adapter() or (model.stored.folder and model.stored.folder.base))


def _write_folder(
    model: Pretrained, weights: models.LazyWeights, path: Path, to: Format, dtype: torch.dtype | None
) -> None:
    """Writes the model with its tokenizer as a native or a Hugging Face folder, which appears only when complete."""
    config = model.config()
    with replacing(path) as draft, naming(path):
        if to == "hf":
            models.save_hf_model(config, weights, draft, _token_ids(model, config), dtype)
            _save_tokenizer_for_transformers(model, config, draft)
        else:
            models.save_model(config, weights, draft)
            model.save_text_handling(draft)
            if (identity := model.identity()).keys() - {"tokenizer"}:  # A saved tokenizer needs no record.
                write_record(draft, identity)


def _token_ids(model: Pretrained, config: models.ModelConfig) -> dict[str, int | None]:
    """Returns the ids of the special tokens for transformers' config, by role.

    A GPT classifier there reads the last token that is not padding, and takes no batch without a padding token. So
    such a model is given one, unless its texts end with that token.
    """
    tokenizer = model.find_tokenizer()
    ids = {role: getattr(tokenizer, f"{role}_id", None) for role in ("bos", "eos", "eod", "pad")}
    if config.has_encoder or not (head := getattr(config, "head", None)) or head.embedding:
        return ids
    ids["pad"] = classifier_pad_id(config, tokenizer)
    if ids["pad"] is None and any(ids[role] is not None for role in ("eos", "eod")):
        logger.warning(
            "The tokenizer ends each text with its padding token, which transformers would skip. So config.json has "
            "no pad_token_id, and transformers classifies one text at a time."
        )
    return ids


def _write_adapter(
    model: Pretrained, weights: models.LazyWeights, path: Path, source: str | Path, given: str | Path | None
) -> None:
    """Writes a LoRA run's adapter for peft, and warns of whatever would keep peft from using it as it is."""
    if (adapter := model.adapter()) is None:
        raise TrainError(
            f"{source} has no adapter to write: give the folder, a checkpoint or the export of a run with LoRA, or "
            "convert to hf."
        )
    config, name = model.config(), resolved(str(given)) if given else adapter.base
    if name is None:
        raise TrainError(
            f"{source} started from random weights, so its adapter has no base; convert it to hf."
        )
    fix = (
        "Name a copy of the model that the run started from with --base (a folder, a checkpoint or NAME@COMMIT), or "
        "convert to hf, which needs no base."
    )
    has_moved = not given and Path(name).is_absolute() and not Path(name).exists()
    with replacing(path) as draft:
        try:
            base = None if has_moved else Pretrained(name)
            folder = base.stored.folder if base else None
            location = base.location if base else name
            with naming(path):
                models.save_peft_adapter(
                    config,
                    weights,
                    adapter.weights,
                    draft,
                    base=location.partition("@")[0] if folder and folder.commit else location,
                    revision=folder.commit if folder else None,
                    alpha=adapter.config.alpha,
                    dropout=adapter.config.dropout,
                    base_model=base.stored if base else None,
                    token_ids=_token_ids(model, config),
                )
        except (models.ModelError, TrainError) as error:
            raise TrainError(
                f"no adapter can be written for {source}: {str(error).rstrip('.')}. {fix}"
            ) from error
        with naming(path):
            _save_tokenizer_for_transformers(model, config, draft)
    if problem := _base_problem(base, name, model):
        logger.warning(f"peft cannot load the adapter as it stands: {problem}")
    if config.has_decoder and not getattr(config, "head", None):
        _warn_unless_base_stops(base, model)


def _warn_unless_base_stops(base: Pretrained | None, model: Pretrained) -> None:
    """Warns if the model has end tokens that its base lacks, since peft would generate past them."""
    config, tokenizer = model.config(), model.find_tokenizer()
    own = getattr(config, "end_ids", ())
    if set(own) - set(getattr(base and base.config(), "end_ids", ())):
        ends = list(dict.fromkeys(end_ids(config, tokenizer) if tokenizer else own))
        logger.warning(
            "peft ends a generation only at the base's end tokens, and this model has others. Pass "
            f"eos_token_id={ends} to generate(); the adapter's generation_config.json has them."
        )


def _base_problem(base: Pretrained | None, name: str, model: Pretrained) -> str | None:
    """Returns why peft cannot load the adapter onto the base of that name, or None if it can."""
    if base is None:
        return f"its base, {name}, is no longer there. Say where it is with --base, which also checks it."
    folder, tokenizer = base.stored.folder, model.find_tokenizer()
    if folder is None or folder.is_native or folder.base:
        return f"convert {name} to hf, and name the result with --base."
    rows = model.config().vocab_size or 0
    if rows > max(base.config().vocab_size or 0, tokenizer.vocab_size if tokenizer else 0):
        return f"it has more rows than tokens, so first call resize_token_embeddings({rows}) on its base."
    return None


def _warn_unless_tokenizer(model: Pretrained) -> None:
    """Warns if the model's tokenizer cannot be opened, and so will not be written."""
    try:
        model.tokenizer()
    except TokenizerError as error:
        padding = ", and keeps any padding of its vocabulary" if model.is_padded() else ""
        logger.warning(
            f"{error} The model is written without a tokenizer{padding}; name one with --tokenizer."
        )


def _save_tokenizer_for_transformers(model: Pretrained, config: models.ModelConfig, folder: Path) -> None:
    """Writes the tokenizer so that, in transformers, it adds the same special tokens to a text as training did."""
    if not (tokenizer := model.find_tokenizer()):
        save_none_for_transformers(folder)
        return
    prompts, head = model.prompts(), getattr(config, "head", None)
    reading = head and (head.embedding or head.reranker)
    limit = (reading.max_length if reading else None) or config.position_limit
    try:
        tokenizer.save_for_transformers(
            folder,
            max_length=limit or (prompts.max_length if prompts else None),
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
