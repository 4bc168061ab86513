"""Runs `megalith test`: chooses the job from the model and the files, and runs it on one device or many."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megalith.eval import write_rows
from megalith.train.checkpoint.outputs import check_output
from megalith.train.config.registry import input_files
from megalith.train.engine.cpu_tuning import tune_cpu
from megalith.train.errors import TrainError
from megalith.train.inference.devices import choose_device, choose_dtype
from megalith.train.interfaces.batch_runner import BatchRunner, ProgressCallback
from megalith.train.interfaces.dispatch import make_test_job, with_files_found
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestJob, TestRequest, TestResult
from megalith.train.tasks.shared.prediction_files import is_predictions_file

if TYPE_CHECKING:
    from megalith.train.preflight.hardware import Devices

logger = logging.getLogger("megalith.train")

_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
# The ranks meet only after their last batch, and one may be much slower than another.
_TIMEOUT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class RunOptions:
    """The options of `evaluate` that say where and how the model runs, whatever the job."""

    device: str | None
    devices: int
    batch_size: int | None
    dtype: str
    owns_process: bool
    progress: ProgressCallback | None


def run_test(model: OpenedModel, request: TestRequest, options: RunOptions) -> dict[str, float]:
    """Returns the model's scores on the request's files, which may be glob patterns, and writes any predictions."""
    choose_dtype(options.dtype)
    device = choose_device(options.device)
    request = with_files_found(request)
    output = _predictions_path(model, request)
    job = make_test_job(model, request)

    is_launched = any(os.environ.get(name, "1") != "1" for name in _WORLD_SIZE_VARIABLES)
    if options.devices == 1 and not is_launched:
        result, is_first = job.run(_load_runner(model, device, options)), True
    else:
        from megalith.parallel import is_first_process  # This import takes seconds.

        result, is_first = _run_on_ranks(job, model, device, options), is_first_process()
    if output and is_first:
        write_rows(output, result.predictions)
        if job.eval_options:
            logger.info(f"To score the predictions again: megalith eval {output} {job.eval_options}")
    return result.scores


def _predictions_path(model: OpenedModel, request: TestRequest) -> Path | None:
    """Returns the file of --predictions. Raises, before any work, unless it can be written and nothing is lost."""
    if not request.predictions:
        return None
    path = Path(request.predictions).expanduser()
    inputs = [*request.files, *(request.references or ()), *input_files("test", request.options)]
    model_files = [model.name, model.hparams, model.tokenizer_source]
    check_output(path, [*inputs, *model_files], is_predictions_file, "--predictions")
    # `check_output` accepts pipes and devices, but this file is written under another name and then renamed.
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if (path.exists() and not path.is_file()) or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise TrainError(f"--predictions is {path}, where no file can be written; choose another name.")
    return path


def _load_runner(model: OpenedModel, device: torch.device, options: RunOptions) -> BatchRunner:
    """Loads the model on the device, and returns a runner for it."""
    module = model.load(device)
    if options.owns_process and device.type == "cpu":
        tune_cpu(module)
    return BatchRunner(module, device, options.batch_size, choose_dtype(options.dtype), options.progress)


def _run_on_ranks(job: TestJob, model: OpenedModel, device: torch.device, options: RunOptions) -> TestResult:
    """Runs the job on a launcher's ranks, or else on as many new ones as --devices asks for."""
    from megalith.parallel import launcher_ranks
    from megalith.train.preflight.hardware import Devices

    count = options.devices
    if launched := launcher_ranks():
        count = launched.size
    elif device.type == "cuda" and count > (gpus := torch.cuda.device_count()):
        raise TrainError(f"--devices is {count}, but there are {gpus} GPU(s); lower it.")
    devices = Devices("cuda" if device.type == "cuda" else "cpu", count, count)
    if devices.starts_ranks:  # A callback cannot be sent to another process.
        options = replace(options, progress=None)
    return devices.run(_run_rank, job, model, devices, options)


def _run_rank(job: TestJob, model: OpenedModel, devices: "Devices", options: RunOptions) -> TestResult:
    """Joins the other ranks, and runs the job with this rank's share of the batches."""
    from megalith.parallel import join_world

    with join_world(devices.kind, timeout_seconds=_TIMEOUT_SECONDS) as world:
        model.source.agree(world.side_channel)
        runner = replace(_load_runner(model, world.device, options), ranks=world.everyone)
        return job.run(runner if runner.is_first_rank else runner.without_progress())
