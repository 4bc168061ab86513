"""Each task with its default settings on one fake GPU: the start-up check, then steps until one is only replays."""

from functools import cache
from pathlib import Path

from benchmarks.dry_run import alone_as
from megalith.train import load_settings
from megalith.train.engine.engine import Engine
from megalith.train.engine.evaluation import Evaluator
from megalith.train.engine.loader import load_training
from megalith.train.engine.startup_check import check_on_device
from megalith.train.preflight.hardware import Devices
from megalith.train.preflight.job import prepare_job
from tests.rehearsal.fake_gpu import FakeGpu
from tests.train import every_task


@cache
def _files(corpus):
    (folder := Path(corpus, "every_task")).mkdir(exist_ok=True)
    return every_task.write_files(folder)


def rehearse_replays(case, corpus):
    """Returns what the host does in the first step that records nothing, on a batch that is new to the graphs."""
    settings = every_task.task_settings(case.task, _files(corpus), corpus)
    settings += [
        "precision.dtype=bf16",
        "duration.steps=6",
        "hardware.accelerator=gpu",
        *case.settings.split(),
    ]
    config = load_settings(settings).config
    ranks = config.hardware.devices or 1
    job = prepare_job(config, Devices("cuda", ranks, ranks))
    with FakeGpu() as gpu, alone_as(0, job) as world:
        engine = Engine(job, world)
        warning = check_on_device(job, world, engine.model)
        assert engine.model.graphs, warning
        indices = (indices for indices, _ in job.batches_ahead())
        for step, batch in enumerate(list(load_training(job, world, indices, engine.model.replays_graphs))):
            gpu.waits, gpu.calls = [], []
            queued = engine.backward(batch, step, 1.0)
            engine.update(queued, 0.01)
            calls = [name for name, _ in gpu.calls]
            if "capture" not in calls:
                break
        seen = {"warning": warning, "calls": calls, "waits": [*gpu.waits]}
        Evaluator(job, engine, world).try_out(1)
        return seen | {"is_on": engine.model.graphs.is_on, "views": sorted(gpu.views)}
