"""Chooses the job from the model and the files, and runs it on one device or many."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megalith.eval import write_rows
from megalith.indexed_data import Column, column_names, find_files, table_format
from megalith.train.checkpoint.outputs import check_output
from megalith.train.engine.cpu_tuning import tune_cpu
from megalith.train.errors import TrainError
from megalith.train.inference.opening import OpenedModel, choose_device
from megalith.train.inference.running import Progress, Running
from megalith.train.inference.trial import PERPLEXITIES, Outcome, Request, Trial
from megalith.train.tasks.labelled.test import HeadTrial
from megalith.train.tasks.pretraining.last_word import LastWordTrial
from megalith.train.tasks.pretraining.perplexity import PerplexityTrial, indexed_prefix

if TYPE_CHECKING:
    from megalith.train.preflight.hardware import Devices

logger = logging.getLogger("megalith.train")

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LAUNCHERS = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_RANKS_WAIT_SECONDS = 24 * 3600  # They meet only at the end, and each has its own pace.


@dataclass(frozen=True)
class Hardware:
    device: str | None
    devices: int
    batch_size: int | None
    dtype: str
    owns_process: bool


def run_test(
    model: OpenedModel, inputs: Sequence[str], request: Request, hardware: Hardware, progress: Progress | None
) -> dict[str, float]:
    if hardware.dtype not in _DTYPES:
        raise TrainError(f"--dtype is {hardware.dtype}; use one of {', '.join(_DTYPES)}.")
    device = choose_device(hardware.device)
    files = [
        file for name in inputs for file in ([name] if indexed_prefix(name) else map(str, find_files(name)))
    ]
    if not files:
        raise TrainError("there is nothing to score; give --input a file.")
    output = Path(request.predictions).expanduser() if request.predictions else None
    if output:
        sources = [*files, *request.references, model.name, model.hparams, model.tokenizer_source]
        check_output(output, sources, lambda head: head.startswith(b'{"input": '), "--predictions")
        _check_writable(output)
    trial, is_first = _trial(model, files, request), True
    if hardware.devices == 1 and not any(os.environ.get(name, "1") != "1" for name in _LAUNCHERS):
        outcome = trial.run(_running(model, device, hardware, progress))
    else:
        from megalith.parallel import is_first_process  # This import takes seconds.

        devices = _devices(device, hardware.devices)
        outcome = devices.run(
            _run_rank, trial, model, devices, hardware, None if devices.starts_ranks else progress
        )
        is_first = is_first_process()
    if output and is_first:
        write_rows(output, outcome.predictions)
        if trial.eval_options:
            logger.info(f"To score the predictions again: megalith eval {output} {trial.eval_options}")
    return outcome.scores


def _trial(model: OpenedModel, files: Sequence[str], request: Request) -> Trial:
    if model.head:
        return HeadTrial(model, files, request)
    if not model.config.has_decoder:
        raise TrainError(
            f"{model.name} is an encoder with no task's head, so it has nothing to be scored on. Give it one first, "
            "as with `megalith train init_from=MODEL data.kind=classification data.train.files=train.csv`."
        )
    if model.config.has_encoder:
        from megalith.train.tasks.pairs.test import PairTrial

        return PairTrial(model, files, request)
    if request.metric == "last_word":
        return LastWordTrial(model, files, request)
    if _are_chats(model, files[0], request):
        from megalith.train.tasks.chat.test import ChatTrial

        return ChatTrial(model, files, request)
    if request.metric not in (None, *PERPLEXITIES):
        raise TrainError(
            f"the metric {request.metric} cannot score a GPT on plain text; use perplexity or last_word."
        )
    return PerplexityTrial(model, files, request)


def _are_chats(model: OpenedModel, file: str, request: Request) -> bool:
    if request.columns.keys() - {"ignore"}:
        return "text" not in request.columns
    if not table_format(file) or request.header is False:
        return False
    from megalith.train.tasks.chat.tables import is_chat_file

    text = Column(["text"], "")
    is_tuned = "chat_format" in model.source.identity()  # Then it knows the columns.
    return is_chat_file(file) or (is_tuned and not text.find(column_names(file, [text])))


def _check_writable(path: Path) -> None:
    """Before the work, and not after it."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if (path.exists() and not path.is_file()) or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise TrainError(f"--predictions is {path}, where no file can be written; choose another name.")


def _running(
    model: OpenedModel, device: torch.device, hardware: Hardware, progress: Progress | None
) -> Running:
    loaded = model.load(device)
    if hardware.owns_process and device.type == "cpu":
        tune_cpu(loaded)
    return Running(loaded, device, hardware.batch_size, _DTYPES[hardware.dtype], progress)


def _devices(device: torch.device, count: int) -> "Devices":
    from megalith.parallel import launcher_ranks
    from megalith.train.preflight.hardware import Devices

    if launched := launcher_ranks():
        count = launched.size
    elif device.type == "cuda" and count > (found := torch.cuda.device_count()):
        raise TrainError(f"--devices is {count}, but there are {found} GPU(s); lower it.")
    return Devices("cuda" if device.type == "cuda" else "cpu", count, count)


def _run_rank(
    trial: Trial, model: OpenedModel, devices: "Devices", hardware: Hardware, progress: Progress | None
) -> Outcome:
    from megalith.parallel import join_world

    with join_world(devices.kind, timeout_seconds=_RANKS_WAIT_SECONDS) as world:
        model.source.agree(world.side_channel)
        running = _running(model, world.device, hardware, progress if world.rank == 0 else None)
        return trial.run(replace(running, ranks=world.everyone))
