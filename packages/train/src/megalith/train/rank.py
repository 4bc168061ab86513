"""One rank's life: joining the others, taking the run folder, training, and saying why it could not."""

from contextlib import ExitStack

import torch

from megalith.parallel import World, join_world
from megalith.train.engine import Engine
from megalith.train.errors import TrainError
from megalith.train.job import Job, prepare_job
from megalith.train.reporting import Reporter, Row, open_reporter
from megalith.train.storage.run_folder import claim
from megalith.train.storage.store import Store
from megalith.train.trainer import Trainer


def run_rank(job: Job) -> Row:
    """Returns the last value of everything that was logged."""
    config, devices = job.config, job.devices
    joining = join_world(
        devices.kind,
        tensor=config.parallel.tensor,
        pipeline=config.parallel.pipeline,
        gpu_indices=devices.gpu_indices,
        timeout_seconds=config.hardware.timeout_minutes * 60,
    )
    try:
        with joining as world:
            return _train(job, world)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise TrainError(
                "out of memory. None of these changes the result: a lower `batch.micro_size`, `memory.recompute`=full, "
                "`parallel.sharding`=optimizer, or a higher `parallel.tensor`. `megalith plan` lists what fits."
            ) from error
        raise


def _train(job: Job, world: World) -> Row:
    notes = []
    # The ranks share the reading of the checkpoint, which is why this is not among the job's own checks.
    while job.resumed and (damage := _damage(job, world)):
        notes.append(f"Warning: the checkpoint {job.resumed.path} is damaged: {damage}.")
        job = prepare_job(job.config, job.devices, damaged=(*job.damaged, job.resumed.path))
    engine = Engine(job, world)
    world.barrier()  # Every rank has read its weights, so the folder may change.
    with ExitStack() as stack:
        reporter = Reporter()
        if world.rank == 0:
            if archive := stack.enter_context(claim(job.config, job.resumed)):
                notes.append(f"What an earlier run left is now in {archive}.")
            reporter = stack.enter_context(open_reporter(job))
            for note in (*notes, job.describe()):
                reporter.note(note)
        world.barrier()
        return Trainer(job, world, engine, stack.enter_context(Store(job, world)), reporter).run()


def _damage(job: Job, world: World) -> str:
    assert job.resumed is not None
    return ", ".join(filter(None, world.everyone.gather(job.resumed.damage(world.rank, world.size))))
