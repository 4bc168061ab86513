"""A run that has been checked and has its samples in order: what is sent to the ranks."""

from dataclasses import dataclass
from pathlib import Path

from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Order, Samples
from megalith.train.preflight.hardware import Devices
from megalith.train.preflight.plugins import Given
from megalith.train.preflight.review import Review, review_run


@dataclass(frozen=True)
class Job(Review):
    samples: Samples
    order: Order

    @classmethod
    def of(cls, review: Review) -> "Job":
        """Builds the training indices, unless they are cached."""
        try:
            samples, order = review.data.samples(review.progress.sample_requests)
        except MemoryError:
            raise TrainError(
                f"the order of {review.timeline.total_samples:,} samples does not fit in memory; "
                "check `duration.steps` and `batch.global_size`."
            ) from None
        return cls(**vars(review), samples=samples, order=order)

    def describe(self) -> str:
        config, last_step = self.config, self.timeline.last_step
        splits = self.describe_splits()
        start = f"Resuming after step {self.progress.step:,} of" if self.resumed else "Training for"
        return (
            f"{self.spec.name} with {self.parameter_count:,} parameters, on "
            f"{self.devices.describe()} in {config.precision.dtype}{splits}. {start} {last_step:,} steps of "
            f"{config.batch.global_size:,} samples, in {config.run_dir}."
        )


def prepare_job(
    config: RunConfig, devices: Devices | None = None, damaged: tuple[Path, ...] = (), given: Given = Given()
) -> Job:
    """Writes nothing but index caches. The devices are this machine's, unless they are given."""
    return Job.of(review_run(config, devices, damaged, given))
