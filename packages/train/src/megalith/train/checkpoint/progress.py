"""The state of a run apart from its tensors. Together they are all that a resume needs."""

from dataclasses import dataclass, field

from megalith.train.checkpoint.data_files import DataFile
from megalith.train.config.optimization import PrecisionConfig


@dataclass
class LossScaleState:
    """Holds the state of fp16's dynamic loss scale."""

    scale: float
    clean_steps: int
    """The steps in a row that have not overflowed."""
    tolerance: int
    """The overflows that are left before the scale halves."""


def initial_loss_scale(config: PrecisionConfig, saved: LossScaleState | None) -> LossScaleState | None:
    """Returns the loss scale with which a run starts or resumes, or None if its loss is not scaled."""
    if config.dtype != "fp16":
        return None
    if saved and not config.fixed_scale:
        return saved
    return LossScaleState(config.fixed_scale or config.initial_scale, 0, config.hysteresis)


@dataclass(frozen=True)
class BlendRecord:
    """Records a phase of a pretraining run, in which its datasets keep their weights. It lasts until the next phase."""

    start: int
    """The samples that the run had consumed before this phase."""
    files: list[DataFile]
    weights: list[float]
    request: int | None = None
    """The samples for which the phase's datasets were shuffled, or None if they go on from their positions."""
    seed_number: int = 0
    """A number that varies the seed of that shuffle, as in `megalith.indexed_data.BlendPhase`."""


@dataclass(frozen=True)
class MixtureRecord:
    """Records how a run that trains epoch by epoch drew from its files, between two restarts of its data."""

    files: list[DataFile]
    lengths: list[int]
    """The number of examples in each file."""
    probabilities: list[float] | None
    """The chance of drawing from each file, or None if the files are joined end to end."""
    seed: int
    shuffle: bool
    position: int = 0
    """The data position at which the run left this mixture."""


@dataclass
class Progress:
    """Holds a run's counters and its position in the data.

    It has no random state, since dropout is seeded by the step.
    """

    step: int = 0
    """The steps taken, skipped ones included."""
    consumed_samples: int = 0
    consumed_tokens: int = 0
    """The tokens of those samples: the whole sequence length of each in pretraining, and otherwise its real ones."""
    data_position: int = 0
    """The sampler's position, which also counts the rows that drop_last passed over."""
    sample_requests: list[int] = field(default_factory=list)
    """The samples that the run has asked a stream for, since its data last restarted. A longer run adds an entry."""
    blends: list[BlendRecord] = field(default_factory=list)
    """The phases of a pretraining run, from which each dataset's position follows. Some may lie ahead."""
    mixtures: list[MixtureRecord] = field(default_factory=list)
    """The same for a run that trains epoch by epoch."""
    data_origin: int = 0
    """The samples that were consumed before the data last restarted."""
    updates: int = 0
    """The steps that were not skipped."""
    updated_samples: int = 0
    """The samples of those steps."""
    schedule_origin: int = 0
    """The step or sample count, whichever the schedule uses, at which it was last restarted."""
    optimizer_origin: int = 0
    """The updates that came before the optimizer's state was last started anew."""
    pinned_model_fields: list[str] = field(default_factory=list)
    """Fields of `model` that a resume takes from the checkpoint, whatever NeMo's keys or Megatron's flags give them."""
    loss_scale: LossScaleState | None = None
    skips_in_a_row: int = 0
    is_stopped: bool = False
    """Whether a callback made this step the last."""
