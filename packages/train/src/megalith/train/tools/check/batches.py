"""Shows the samples of one step as text, for `megalith data batch`, without replaying the steps before it."""

from functools import partial

import numpy as np

from megalith.train.checkpoint.progress import Progress
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.optimizer import Optimizer
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.preflight.job import Job
from megalith.train.preflight.plugins import Given
from megalith.train.preflight.timeline import position_after
from megalith.train.tasks.shared.showing import printable
from megalith.train.tools.check.remote import Cards, review_anywhere


class _AnyOptimizer(Optimizer):
    """Stands in for a plug-in's optimizer, and accepts any options."""

    class Options(Optimizer.Options, extra="allow"):
        """Accepts any keys."""


def describe_batch(config: RunConfig, step: int, rows: int | None, gpus: int | None) -> str:
    """Returns the samples that a step trains on, or the first `rows` of them, as text. Steps count from 1."""
    if "data" in config.plugins:
        raise TrainError(
            f"`data.kind` is {config.data.kind}, and only the built-in tasks' batches can be shown."
        )
    # Neither callbacks nor the optimizer shape a batch, and this command imports no plug-in.
    config = config.model_copy(update={"callbacks": []})
    review = review_anywhere(config, Cards(gpus), Given(optimizer=_AnyOptimizer()), check_outputs=False)
    if not 1 <= step <= review.timeline.last_step:
        raise TrainError(f"there is no step {step}: the run has steps 1 to {review.timeline.last_step:,}.")
    job = Job.of(review)
    assert isinstance(job.spec, TransformerSpec)
    indices = step_indices(job, step)
    batch, tokenizer = job.samples.batch(indices[:rows]), job.task.tokenizer

    def spell(ids: np.ndarray) -> str:
        text = tokenizer.decode(ids, skip_special=False) if tokenizer else " ".join(map(str, ids))
        return printable(text)

    lines = [f"Step {step:,} has {len(indices):,} samples."]
    for row, index in enumerate(indices[:rows]):
        sample = {name: values[row] for name, values in batch.items()}
        lines += ["", f"[{row}] sample {index}, {sample['lengths']} tokens"]
        lines += [*map(printable, job.task.describe_sample(sample))] or job.spec.describe(sample, spell)
    return "\n".join(lines)


def step_indices(job: Job, step: int) -> np.ndarray:
    """Returns the indices of a step's samples. Raises for a past step that the present settings do not determine."""
    start, sizes = job.progress, job.timeline.sizes
    advance = partial(position_after, job.data, sizes)
    if step > start.step:
        consumed, position = advance(start, step - 1)
        return job.order.take(position, sizes.at(consumed))[0]
    (consumed, position), reached = advance(Progress(), step - 1), advance(Progress(), start.step)
    is_known = reached == (start.consumed_samples, start.data_position)
    if start.blends:  # A blend keeps its earlier phases, even those from before a restart.
        is_known = reached[0] == start.consumed_samples and consumed >= start.blends[0].start
        position -= start.consumed_samples - start.data_position
    if not is_known:
        raise TrainError(
            f"the batch size or the data changed before step {start.step:,}, so these settings do not tell "
            f"what step {step:,} saw. Give those that the run began with, and an unused `run_dir`."
        )
    return job.order.take(position, sizes.at(consumed))[0]
