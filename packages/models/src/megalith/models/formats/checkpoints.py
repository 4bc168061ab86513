"""Opens .nemo archives, Lightning checkpoints and Megatron-LM folders."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import ModelError
from . import bert_lm
from .byte_ranges import ByteRange, archive_members, folder_members
from .hparams import model_section, read_hparams
from .megatron_configs import config_from_nemo, has_centred_norms, most_padding, nemo_settings, stack_settings
from .megatron_weights import QkvLayout, family_of, join_stages, uncentre_norms
from .other_kinds import refuse_run
from .ranks import RANK_FOLDER, Ranks, read_rank, read_ranks, stages_of
from .sharded import COMMON, INDEX, read_sharded
from .stored import StoredModel, reading_settings
from .unpickling import plain

NEMO_CONFIG = "model_config.yaml"
NEMO_WEIGHTS = "model_weights.ckpt"
_LATEST = "latest_checkpointed_iteration.txt"
_MEGATRON_FILES = ("model_optim_rng.pt", "model_rng.pt")
_SHARDED_MARKS = (INDEX, COMMON)
_OLD_LAYOUTS = {0: QkvLayout.STACKED, 1: QkvLayout.CHANNEL_MAJOR}
# The settings leave these sizes to the tokenizer, or name them differently from one version to the next.
_ROWS = {
    "embedding.weight": "vocab_size",
    "encoder.position_embedding.weight": "max_positions",
    "decoder.position_embedding.weight": "max_positions",
}


def open_checkpoint(path: Path, hparams: Path | None) -> StoredModel | None:
    """Opens NeMo's or Megatron-LM's files, or returns None if the path is not one.

    `hparams` replaces the stored settings.
    """
    if path.is_dir():
        refuse_run(path)
        if (path / NEMO_CONFIG).is_file():
            return _open_archive(path, folder_members(path, levels=3), hparams)
        return _open_folder(path, hparams)
    if path.suffix == ".nemo" and path.is_file():
        return _open_archive(path, archive_members(path), hparams)
    return _open_file(path, hparams) if path.suffix in (".ckpt", ".pt", ".pth", ".bin") else None


def _open_archive(path: Path, members: Mapping[str, ByteRange], hparams: Path | None) -> StoredModel:
    """Opens a .nemo archive, packed or unpacked, given its files."""
    sharded = {
        name.removeprefix("model_weights/"): region
        for name, region in members.items()
        if name.startswith("model_weights/")
    }
    if NEMO_WEIGHTS in members:
        ranks, whole = {(0, 0): read_rank(members[NEMO_WEIGHTS])}, True
    elif sharded:
        ranks, whole = {(0, 0): read_sharded(str(path), sharded)}, True
    else:
        ranks, whole = read_ranks(members, NEMO_WEIGHTS), False
    if not ranks or NEMO_CONFIG not in members:
        lacking = NEMO_CONFIG if ranks else NEMO_WEIGHTS
        raise ModelError(f"{path} has no {lacking}, so it is no whole .nemo archive; copy it again")
    settings = read_hparams(ByteRange.of(hparams) if hparams else members[NEMO_CONFIG])
    files = {
        name: region.read for name, region in members.items() if "/" not in name and name != NEMO_WEIGHTS
    }
    with reading_settings(f"the config of {path}"):
        if (packed := bert_lm.config_file(settings).removeprefix("nemo:")) in files:
            settings["language_model"]["config"] = json.loads(files[packed]())
    return replace(_model(path, "a NeMo archive", ranks, settings, whole=whole), files=files)


def _open_folder(path: Path, hparams: Path | None) -> StoredModel | None:
    """Opens a Megatron-LM checkpoint folder, or returns None if the folder is not one."""
    folder = _latest_iteration(path) if (path / _LATEST).is_file() else path
    if RANK_FOLDER.fullmatch(folder.name):
        folder = folder.parent
    if any((folder / mark).is_file() for mark in _SHARDED_MARKS):
        ranks = {(0, 0): read_sharded(str(folder), folder_members(folder))}
        ranks[0, 0].setdefault("checkpoint_version", 3.0)  # These are all newer than the old layouts.
        return _with_settings(folder, ranks, hparams, whole=True)
    if any(folder.glob("mp_rank_*")) and (ranks := read_ranks(folder_members(folder), *_MEGATRON_FILES)):
        return _with_settings(folder, ranks, hparams, whole=False)
    if folder != path:
        raise ModelError(f"{folder} has no mp_rank_00/{_MEGATRON_FILES[0]} and no {INDEX}; copy it again")
    if not (path / "config.json").exists():
        patterns = (
            "iter_*",
            "*.nemo",
            "*.ckpt",
            "?p_rank_00*/*.ckpt",
            "checkpoints/*.nemo",
            "checkpoints/*.ckpt",
        )
        if inside := sorted(str(found) for pattern in patterns for found in path.glob(pattern)):
            raise ModelError(f"{path} is a folder of checkpoints; name one of them, such as {inside[-1]}")
    return None


def _latest_iteration(path: Path) -> Path:
    """Returns the folder of the iteration that Megatron-LM's tracker file names."""
    text = (path / _LATEST).read_text(encoding="utf-8-sig", errors="replace").strip()
    folder = path / (f"iter_{int(text):07d}" if text.isdecimal() else "release")
    if not (text.isdecimal() or text == "release") or not folder.is_dir():
        raise ModelError(
            f"{path / _LATEST} says {text[:40]!r}, which is not there; name an iter_ folder instead"
        )
    return folder


def _open_file(path: Path, hparams: Path | None) -> StoredModel | None:
    """Opens a .ckpt or .pt file. With model parallelism, there is a file of this name in each rank's folder."""
    if RANK_FOLDER.fullmatch(path.parent.name):
        path = path.parent.parent / path.name
    elif path.is_file():
        return _with_settings(path, {(0, 0): read_rank(ByteRange.of(path))}, hparams, whole=True)
    ranks = read_ranks(folder_members(path.parent), path.name) if any(path.parent.glob("?p_rank_*")) else {}
    return _with_settings(path, ranks, hparams, whole=False) if ranks else None


def _with_settings(path: Path, ranks: Ranks, hparams: Path | None, *, whole: bool) -> StoredModel:
    """Opens the ranks' files with the settings that they hold, or else with those of an hparams.yaml."""
    first = next(iter(ranks.values()))
    is_lightning = "state_dict" in first or "hyper_parameters" in first
    is_megatron = not is_lightning and any(
        key in first for key in ("args", "iteration", "checkpoint_version")
    )
    with reading_settings(f"the settings in {path}"):
        arguments = plain(first.get("args")) or {}
        stored = (
            nemo_settings(arguments) if arguments else model_section(plain(first.get("hyper_parameters")))
        )
    if hparams is None and not stored:
        nearby = (folder / "hparams.yaml" for folder in (path, *path.absolute().parents[:2]))
        hparams = next(filter(Path.is_file, nearby), None)
    settings = read_hparams(ByteRange.of(hparams)) if hparams else stored

    step = first.get("global_step", first.get("iteration"))
    in_name = re.search(r"consumed_samples=(\d+)", path.name)
    samples = in_name[1] if in_name else arguments.get("consumed_train_samples")
    counts = [
        f"step {step}" if isinstance(step, int) else "",
        f"{samples} samples consumed" if samples else "",
    ]
    with reading_settings(f"the checkpoint_version of {path}"):
        layout = _OLD_LAYOUTS.get(int(first.get("checkpoint_version") or 0)) if is_megatron else None
    origin = (
        "a Megatron-LM checkpoint"
        if is_megatron
        else "a Lightning checkpoint"
        if is_lightning
        else "a file of weights"
    )
    model = _model(path, origin, ranks, settings, whole=whole, layout=layout)
    return replace(model, progress=", ".join(filter(None, counts)) or None)


def _model(
    path: Path,
    origin: str,
    ranks: Ranks,
    settings: dict[str, Any],
    *,
    whole: bool,
    layout: QkvLayout | None = None,
) -> StoredModel:
    """Joins the ranks' tensors into one model.

    `whole` says that the weights are not split, whatever the settings say of the run that made them.
    """
    with reading_settings(f"the settings of {path}"):
        sizes = [
            1 if whole else int(settings.get(f"{kind}_model_parallel_size") or 1)
            for kind in ("tensor", "pipeline")
        ]
        stages = stages_of(str(path), ranks, *sizes)
        if bert_lm.holds_one(stages[0][0]):
            return bert_lm.open_bert_lm(str(path), origin, stages[0][0], settings)
        if not settings and (path.parent / "config.json").is_file():
            raise ModelError(f"{path} has only weights; name its folder, which has their config.json too")
        if not settings:
            raise ModelError(
                f"{path} does not record its model's settings; give its hparams.yaml, or a YAML file with "
                "NeMo's keys (--hparams FILE, or megalith.init_hparams=FILE in a run)"
            )
        family = family_of(stages)
        config = config_from_nemo(family, settings)
        is_stacked = stack_settings(settings).get("megatron_legacy")
        layout = layout or (QkvLayout.STACKED if is_stacked else QkvLayout.INTERLEAVED)
        tensors = join_stages(str(path), stages, config, layout)
        if has_centred_norms(settings):
            tensors = uncentre_norms(tensors)
        if "embedding.weight" not in tensors:
            raise ModelError(
                f"{path} has no word embeddings, so it is no whole BERT, GPT or T5 of Megatron's"
            )
        if len(stages) * len(stages[0]) > 1:
            origin += f" (tensor-parallel size {len(stages[0])}, pipeline stages {len(stages)})"
        rows = {field: tensors[name].shape[0] for name, field in _ROWS.items() if name in tensors}
        return StoredModel(
            config.model_copy(update=rows),
            lambda _: tensors,
            lambda: [tensor for stage in stages for shard in stage for tensor in shard.values()],
            origin,
            most_padding=most_padding(settings),
            settings=settings,
        )
