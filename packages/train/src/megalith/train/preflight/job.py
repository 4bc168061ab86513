"""A run that has passed its checks and has its samples in order. This is what each rank is given."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from megalith.models import LazyWeights, save_model, shapes_of, write_folder
from megalith.train.checkpoint.adapters import Adapter
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.progress import Progress
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Order, Samples
from megalith.train.model.blueprint import is_built_in
from megalith.train.preflight.compiling import choose_compile
from megalith.train.preflight.hardware import Devices
from megalith.train.preflight.plugins import Given
from megalith.train.preflight.review import Review, review_run
from megalith.train.preflight.settling import with_values


@dataclass(frozen=True)
class Job(Review):
    """Holds a reviewed run with its training samples, and says what its checkpoints and its export contain."""

    samples: Samples
    order: Order

    @classmethod
    def of(cls, review: Review) -> "Job":
        """Returns the job of a reviewed run. It builds the sample indices, and settles whether to compile."""
        try:
            samples, order = review.data.samples(review.progress.sample_requests)
        except MemoryError:
            raise TrainError(
                f"the order of {review.timeline.total_samples:,} samples does not fit in memory; "
                "check `duration.steps` and `batch.global_size`."
            ) from None
        config = with_values(review.config, hardware={"compile": choose_compile(review, samples, order)})
        return cls(**vars(replace(review, config=config)), samples=samples, order=order)

    def batches_ahead(self) -> Iterator[tuple[np.ndarray, int]]:
        """Yields each remaining step's sample indices, and the data position after it."""
        order, timeline, progress = self.order, self.timeline, self.progress

        def walk(step: int, consumed: int, position: int) -> Iterator[tuple[np.ndarray, int]]:
            """Yields each remaining step's sample indices, and the data position after them."""
            for _ in range(step, timeline.last_step):
                indices, position = order.take(position, timeline.sizes.at(consumed))
                consumed += len(indices)
                yield indices, position

        return walk(progress.step, progress.consumed_samples, progress.data_position)

    def describe(self) -> str:
        """Returns the line that announces the run: its model, devices, length and folder."""
        config, last_step = self.config, self.timeline.last_step
        splits = self.describe_splits()
        start = f"Resuming after step {self.progress.step:,} of" if self.resumed else "Training for"
        return (
            f"{self.spec.name} with {self.parameter_count:,} parameters, on "
            f"{self.devices.describe()} in {config.precision.dtype}{splits}. {start} {last_step:,} steps of "
            f"{config.batch.global_size:,} samples, in {config.run_dir}."
        )

    def checkpoint_record(
        self, path: Path, progress: Progress, metrics: dict[str, Any], callbacks: dict[str, Any]
    ) -> Checkpoint:
        """Returns the record of a checkpoint of this job, without the checksums of its files."""
        model = self.config.model and self.task.stored_model(self.config.model, None)
        return Checkpoint(
            path=path,
            progress=progress,
            metrics=metrics,
            config=self.config.model_copy(update={"model": model}).model_dump(mode="json"),
            identity=self.identity(self.is_built_in),
            checksums={},
            data=list(self.data.files),
            trained_tokens=self.trained_tokens,
            pretrained_settings=self.pretrained_settings,
            validation=self.validation_digest,
            callbacks=callbacks,
            inputs=self.inputs,
        )

    def write_model(
        self, trained: LazyWeights, folder: Path, checkpoint: Checkpoint | None
    ) -> dict[str, str | None]:
        """Writes the model into a new folder, and returns its identity. The weights are any `checkpoint`'s."""
        weights: Mapping[str, Tensor] = trained
        for transform in reversed(self.spec.transforms(self.config)):
            weights = transform.export(weights)
        built_in = is_built_in(self.spec, shapes_of(weights))
        if self.spec.config and built_in:
            save_model(self.task.stored_model(self.spec.config, checkpoint), weights, folder)
        else:
            settings = {"megalith_plugin": self.config.data.model_dump(mode="json")}
            write_folder(settings, weights, folder, has_buffers=True)
        if self.frozen and built_in:
            Adapter.of(self.config.model_dump(mode="json"), trained, self.frozen).save(folder)
        self.save_text_handling(folder)
        return self.identity(built_in)

    def save_beside_tensors(self, folder: Path) -> None:
        """Writes what a checkpoint holds apart from its tensors and its record."""
        self.save_text_handling(folder)
        self.task.save_state(folder)

    def save_text_handling(self, folder: Path) -> None:
        """Writes the tokenizer and the prompt format, where the task has them."""
        if self.task.tokenizer is not None:
            self.task.tokenizer.save(folder)
        if self.task.prompts is not None:
            self.task.prompts.save(folder)


def prepare_job(
    config: RunConfig, devices: Devices | None = None, damaged: tuple[Path, ...] = (), given: Given = Given()
) -> Job:
    """Reviews a run as `review_run` does, and orders its samples. It writes only caches."""
    return Job.of(review_run(config, devices, damaged, given))
