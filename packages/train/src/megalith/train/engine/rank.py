"""Runs one rank: it joins the others, takes the run folder, trains, and explains any failure."""

import errno
import logging
import pickle
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

from megalith.models import use_fast_cpu_linear
from megalith.parallel import World, join_world
from megalith.train.callbacks.calling import Callbacks
from megalith.train.callbacks.terminal import Terminal
from megalith.train.checkpoint.run_folder import claim
from megalith.train.checkpoint.store import Store
from megalith.train.checkpoint.tensors import damage_among
from megalith.train.config.run import RunConfig
from megalith.train.engine.agreement import check_shared_folder, other_checkpoint, shared_facts
from megalith.train.engine.cpu_tuning import tune_cpu
from megalith.train.engine.engine import Engine
from megalith.train.engine.evaluation import Evaluator
from megalith.train.engine.startup_check import check_on_device
from megalith.train.engine.trainer import Trainer
from megalith.train.errors import TrainError
from megalith.train.interfaces.callback import Row
from megalith.train.interfaces.importing import importable
from megalith.train.interfaces.randomness import keeping_random_state
from megalith.train.interfaces.task import RunStart
from megalith.train.model.partition import shard_limit
from megalith.train.preflight.hardware import Devices
from megalith.train.preflight.job import Job, prepare_job
from megalith.train.preflight.plugins import Given

logger = logging.getLogger("megalith.train")

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def run_job(job: Job, owns_process: bool) -> Row:
    """Trains on each rank that this process runs or starts, and returns the run's result."""
    devices = job.devices
    if not devices.starts_ranks:
        return run_rank(job, owns_process)
    if not (job.config.plugins or job.given.callbacks):
        return devices.run(run_rank, job)
    try:
        pickle.dumps(job.given)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TrainError(
            f"the objects given to `train` cannot be sent to its {devices.ranks} ranks ({error}); define their classes "
            "at the top of a module, and open files in `open` or `on_start`."
        ) from None
    return devices.run(_run_anew, job.config, devices, job.damaged, job.given)


def _run_anew(config: RunConfig, devices: Devices, damaged: tuple[Path, ...], given: Given) -> Row:
    """Prepares the job again on this rank and runs it, since a plug-in may hold what cannot be pickled."""
    with importable(config):
        return run_rank(_prepare_quietly(config, devices, damaged, given))


def run_rank(job: Job, owns_process: bool = True) -> Row:
    """Returns the run's result, as `train` does."""
    config, devices = job.config, job.devices
    joining = join_world(
        devices.kind,
        tensor=config.parallel.tensor,
        pipeline=config.parallel.pipeline,
        context=config.parallel.context,
        gpu_indices=devices.gpu_indices,
        timeout_seconds=config.hardware.timeout_minutes * 60,
        alike=shared_facts(job),
    )
    try:
        with joining as world, keeping_random_state(world.device):
            return _train(job, world, owns_process)
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise TrainError(
                f"cannot write {error.filename or f'the logs of {config.run_dir}'} ({error.strerror}). Free some "
                "space; the run's checkpoints are intact, and a resume goes on from the newest."
            ) from error
        raise
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise TrainError(
                "out of memory. None of these changes the result: a lower `batch.micro_size`, `memory.recompute`=full, "
                "`parallel.sharding`=optimizer, or a higher `parallel.tensor`. `megalith plan` lists what fits."
            ) from error
        raise


def _train(job: Job, world: World, owns_process: bool) -> Row:
    """Builds the engine once the ranks agree on their checkpoint, and then claims the run folder and trains."""
    notes, ranks = [*_waste(job, world)], world.side_channel
    if world.size > 1:
        check_shared_folder(Path(job.config.run_dir), ranks)
    if other_checkpoint(job, ranks):  # A node may have looked before an earlier attempt's last save was done.
        job = _prepare_again(job)
        if difference := other_checkpoint(job, ranks):
            raise TrainError(
                f"{difference}. The nodes must share the folder that holds it; if they do, start the job again."
            )
    # The ranks share the reading of the checkpoint, which is why this is not among the job's own checks.
    while job.resumed and (damage := damage_among(job.resumed, ranks)):
        notes.append(f"Warning: the checkpoint {job.resumed.path} is damaged: {damage}.")
        job = _prepare_again(job, job.resumed.path)
    engine = Engine(job, world)
    if owns_process and world.device.type == "cpu":
        tune_cpu(engine.model.module)
    elif (
        world.device.type == "cpu" and job.is_built_in
    ):  # The caller's process, and their own model, stay as they are.
        use_fast_cpu_linear(engine.model.module, few_shapes=True)
    if warning := check_on_device(job, world, engine.model):
        notes.append(warning)
    _start_task(
        job, world, engine
    )  # After that check, so that it never computes with a kernel that has failed.
    world.barrier()  # Every rank has read its weights, so the folder may change.
    with ExitStack() as stack:
        has_steps = job.timeline.last_step > job.progress.step
        if world.rank == 0 and (
            archive := stack.enter_context(claim(job.config, job.resumed, job.damaged, has_steps))
        ):
            notes.append(f"What an earlier run left is now in {archive}.")
        world.barrier()
        callbacks = Callbacks(job, world, engine.model.lend)
        for note in (*notes, job.describe()):
            callbacks.note(note)
        stack.enter_context(callbacks)
        if engine.model.replays_graphs and any(world.everyone.gather(engine.model.is_lent)):
            engine.model.turn_off_graphs()  # So that a callback's hooks see no filler either.
            if job.config.hardware.cuda_graphs:
                callbacks.note("Warning: a callback uses the model, so the run goes without CUDA graphs.")
        return Trainer(job, world, engine, stack.enter_context(Store(job, world)), callbacks).run()


def _start_task(job: Job, world: World, engine: Engine) -> None:
    """Lets the task run the model before training. This comes before the run folder changes, since it may refuse."""

    def samples_ahead() -> np.ndarray:
        """Returns the samples that the rest of the run will train on, in the order in which they first come."""
        is_new, found = np.ones(len(job.samples), bool), [np.zeros(0, np.int64)]
        for indices, _ in job.batches_ahead():
            found.append(indices[is_new[indices]])
            is_new[indices] = False
        return np.concatenate(found)

    start = RunStart(
        runner=Evaluator(job, engine, world),
        evaluations=[evaluation for part in job.evaluations.values() for evaluation in part],
        setup=(world.size, engine.model.is_plain, engine.model.replays_graphs),
        samples_ahead=samples_ahead,
        initial_weights=partial(engine.initial_weights, job),
        note=Terminal().note if world.rank == 0 else lambda _: None,
    )
    job.task.start(start)


def _waste(job: Job, world: World) -> Iterator[str]:
    """Yields a warning for idle GPUs, and for sharding that splits nothing."""
    if world.idle_gpus:
        yield (
            f"Warning: {world.idle_gpus} of the {world.idle_gpus + world.size} GPUs that this job sees stay idle. To "
            "use them all, leave the number of devices unset, or have the launcher start a rank for each."
        )
    if shard_limit(job.config.parallel, world.ranks_per_node) == 1 < world.replicas.size:
        yield (
            "Warning: sharding within nodes splits nothing here. It needs equally many consecutive ranks on every "
            "node, enough for two replicas; srun takes --ntasks-per-node."
        )


def _prepare_again(job: Job, *damaged: Path) -> Job:
    return _prepare_quietly(job.config, job.devices, job.damaged + damaged, job.given)


def _prepare_quietly(config: RunConfig, devices: Devices, damaged: tuple[Path, ...], given: Given) -> Job:
    """Prepares the job on this rank, without logging."""
    logger.disabled = True  # Every rank would repeat the warnings that have been given already.
    try:
        return prepare_job(config, devices, damaged, given)
    finally:
        logger.disabled = False
