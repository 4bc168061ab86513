"""Where a run stands. With the tensors, this is all that a resume needs."""

from dataclasses import dataclass, field

from megalith.train.checkpoint.data_files import DataFile


@dataclass
class LossScaleState:
    scale: float
    clean_steps: int
    tolerance: int
    """Overflows left before the scale halves."""


@dataclass(frozen=True)
class BlendRecord:
    """A phase of a pretraining run, in which its corpora keep their weights. It lasts until the next one."""

    start: int
    """The samples that the run had consumed before it."""
    files: list[DataFile]
    weights: list[float]
    request: int | None = None
    seed_number: int = 0
    """These two are as in `BlendPhase`."""


@dataclass(frozen=True)
class MixtureRecord:
    """How a run that goes epoch by epoch has drawn from its files, between two restarts of its data."""

    files: list[DataFile]
    lengths: list[int]
    probabilities: list[float] | None
    """None joins the files end to end."""
    seed: int
    shuffle: bool
    position: int = 0
    """The data position at which the run left it."""


@dataclass
class Progress:
    """Random state is not here: dropout is seeded afresh from the step."""

    step: int = 0
    """Steps taken, skipped ones included."""
    consumed_samples: int = 0
    data_position: int = 0
    """The sampler's position, which also counts the rows that drop_last passed over."""
    sample_requests: list[int] = field(default_factory=list)
    """The samples that the run has asked a stream for, since its data last restarted. A longer run adds an entry."""
    blends: list[BlendRecord] = field(default_factory=list)
    mixtures: list[MixtureRecord] = field(default_factory=list)
    """From these two follows where each corpus or file stands. The last entry is the present one."""
    data_origin: int = 0
    """The samples that were consumed before the data last restarted."""
    updates: int = 0
    """Steps that were not skipped."""
    updated_samples: int = 0
    schedule_origin: int = 0
    """Where the schedule was last restarted, in its own unit."""
    optimizer_origin: int = 0
    """The updates that came before the optimizer's state was last started anew."""
    began_in_first_release: bool = False
    """That release read some foreign settings otherwise, and the model stays as it read them."""
    loss_scale: LossScaleState | None = None
    skips_in_a_row: int = 0
    is_stopped: bool = False
    """Whether a callback made this step the last."""

    @property
    def has_phases(self) -> bool:
        """Whether the order of the samples depends on `blends` or `mixtures`, and not on the settings alone."""
        is_extended = bool(self.blends) and len(self.sample_requests) > 1
        return is_extended or len(self.blends) > 1 or len(self.mixtures) > 1
