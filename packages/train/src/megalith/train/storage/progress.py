"""Where a run stands. With the tensors, this is all that a resume needs."""

from dataclasses import dataclass, field


@dataclass
class LossScaleState:
    scale: float
    clean_steps: int
    tolerance: int
    """Overflows left before the scale halves."""


@dataclass
class Progress:
    """Random state is not here: dropout is seeded afresh from the step."""

    step: int = 0
    """Steps taken, skipped ones included."""
    consumed_samples: int = 0
    data_position: int = 0
    """The sampler's position, which also counts the rows that drop_last passed over."""
    sample_requests: list[int] = field(default_factory=list)
    """The size of each separately seeded segment of the training samples. A longer run adds one."""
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
