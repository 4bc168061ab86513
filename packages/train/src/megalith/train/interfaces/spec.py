"""The interface by which a task describes its model: how to build it, feed it, and split it over ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import Tensor, nn

from megalith.models import ModelConfig
from megalith.parallel import Plan
from megalith.train.config.layout import ParallelConfig
from megalith.train.config.run import RunConfig

if TYPE_CHECKING:
    from megalith.train.interfaces.transform import Transform

Role = Literal["matrix", "embedding", "head", "norm", "bias"]


class Prepared(NamedTuple):
    """Holds one micro-batch on the host, ready for the model."""

    inputs: Mapping[str, Any]
    """The keywords of `model(**inputs)`. Their tensors, nested or not, are moved to the device."""
    counts: Mapping[str, float]
    """How many terms each of the spec's `losses` has, or their summed weights. A step's total below 1 counts as 1."""
    work: Mapping[str, int] = {}
    """The micro-batch's amount of each quantity in the spec's `work`, such as its tokens."""


class Stages(ABC):
    """Describes how a model runs in a pipeline, where each stage is a range of the layout's blocks.

    `model(**inputs, **received, stage=blocks)` runs only those blocks. The first stage also runs what comes before
    them, such as the embedding, and the last what comes after. Each returns its own loss terms, and the activations for
    later stages.
    """

    carries: Sequence[str] = ("hidden",)
    """The names of the activations that pass between stages."""
    split_by_sequence: Sequence[str] = ()
    """The activations of which a rank has only its share of the tokens, under sequence or context parallelism."""
    encoder_blocks: int | None = None
    """The number of the encoder's blocks, if a decoder follows them."""

    @abstractmethod
    def holds(self, stage: range) -> Collection[str]:
        """Returns the names of the parameters and buffers that a stage uses. Each must be in some stage."""

    @abstractmethod
    def receives(self, inputs: Mapping[str, Any], stage: range) -> Mapping[str, Sequence[int]]:
        """Returns the shape of each activation that a stage after the first receives for a micro-batch."""

    def block_result(self, x: Tensor) -> Any:
        """Returns what a block would if it left `x` unchanged. In an evaluation, this replaces other ranks' blocks."""
        return x


@dataclass
class Layout:
    """Names the parts of a built model. Each part allows more settings, and `check` refuses those that lack theirs."""

    blocks: Sequence[nn.Module] = ()
    """The layers that are each sharded, recomputed, offloaded and compiled as a unit. Every pass must run them all."""
    roles: Mapping[str, Role] = field(default_factory=dict)
    """Parameters' roles by name. Any other's follows from its module's type; a vector is a bias or a norm's scale."""
    fused_rows: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each weight that interleaves several matrices by rows, as a fused QKV does: the rows of each in one group."""
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    """The outputs other than losses, as zeros of their shape and type. Each is summed over a step and logged."""
    tensor_plan: Plan | None = None
    """The tensor-parallel style of each module that is split, by its name. `megalith.parallel` has the styles."""
    sequence_plan: Plan | None = None
    """The plan that replaces `tensor_plan` when `parallel.sequence` is on."""
    context_plan: Callable[[int], Plan] | None = None
    """Returns the plan for `parallel.context`, given the number of sequence-parallel ranks.

    The mean of the context ranks' outputs must equal the output of a single rank.
    """
    stages: Stages | None = None
    """How the model runs in a pipeline, which `parallel.pipeline` needs."""
    experts: Sequence[nn.Module] = ()
    """The modules of stacked experts that `parallel.expert` divides among ranks, as `ParallelModel` takes them."""
    attentions: Sequence[nn.Module] = ()
    """The attention modules that selective recomputation runs again in the backward pass."""
    group_blocks: Callable[[int], Sequence[nn.Module]] | None = None
    """Takes how many blocks to recompute as a unit, and returns the modules `f({number: block}, ...)` that run them."""


class FrozenModel(NamedTuple):
    """A second model that a run reads and never trains or saves, such as a teacher. It is split like the trained one.

    Its weights are its spec's initial ones, and a resume is refused if they have changed. For each micro-batch it runs
    first, without dropout or gradients, on what its own spec prepares from the same batch. The trained model's last
    stage then gets the dict that it returns as one more input, under the frozen model's name.
    """

    spec: "ModelSpec"
    trains_only: bool = False
    """Whether validation and the test leave it out."""


class ModelSpec(ABC):
    """Builds a model, and says how to feed and split it.

    `model(**inputs)` returns a dict: each loss as a sum over its terms, and any statistics. The trainer divides
    each by its count in the whole global batch, so that no layout changes the result.
    """

    losses: Sequence[str] = ("loss",)
    """The names of the summed losses. Their means add up to the logged `loss`."""
    regularisers: Sequence[str] = ()
    """The losses that only steer training, such as the experts' balancing loss. They stay out of `val_loss`."""
    perplexity_loss: str | None = None
    """The name of the loss whose exponential is the perplexity, if there is one."""
    work: Sequence[str] = ()
    """The names of the quantities that `prepare` counts for `flops`. The task's `tokens` reads `padded` and `real`."""
    config: ModelConfig | None = None
    """The architecture, if the model is one of Megalith's own."""
    needs_autocast = True
    """Whether the model needs autocast even with `precision.half_weights`, as one with fp32 inputs does."""
    uses_every_parameter = False
    """Whether every pass gives every parameter a gradient, so that the trainer need not look for unused ones."""
    recordable = False
    """Whether CUDA graphs can record its passes: they never read a tensor on the host, and branch only on shapes."""
    has_after_step = True
    """Whether `after_step` does anything. If not, a step's results may be read after the next has begun."""
    frozen_models: Mapping[str, FrozenModel] = {}
    """The models whose outputs this one takes as inputs, by the names of those inputs."""

    @property
    def name(self) -> str:
        """Returns what messages call the model."""
        return type(self).__name__

    @abstractmethod
    def build(self) -> nn.Module:
        """Returns the whole model: on the CPU, with generators that are seeded alike on all ranks, or on "meta"."""

    def initial_weights(self, seed: int) -> Mapping[str, Tensor]:
        """Returns the unsplit values of the parameters that are on "meta". They are read one at a time."""
        return {}

    @abstractmethod
    def prepare(self, batch: Any) -> Prepared:
        """Turns what the samples' `batch` returns into the model's inputs. It runs in a background thread."""

    def prepare_evaluation(self, batch: Any) -> Prepared:
        """Does what `prepare` does, for validation or the test. It may leave out what only training needs."""
        return self.prepare(batch)

    def rounded(self, inputs: Mapping[str, Any], sample_length: int) -> Mapping[str, Any]:
        """Returns prepared inputs in one of a few sizes, for CUDA graphs. They must give the same sums and gradients.

        `sample_length` is the task's. This is called only if the spec is `recordable`, and runs in the background.
        """
        return inputs

    def layout(self, model: Any) -> Layout:
        """Returns the parts of a model that `build` has made. With none, only data parallelism is possible."""
        return Layout()

    def transforms(self, config: RunConfig) -> Sequence["Transform"]:
        """Returns the model's own transforms, which are applied beside those that the settings ask for."""
        return []

    def after_step(self, model: Any, statistics: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Runs on every rank after each update, with the step's statistics on the device. It may set buffers."""

    def flops(self, work: Mapping[str, float]) -> float | None:
        """Returns the FLOPs of a step's forward and backward passes, for the logged `mfu`, if they are known."""
        return None

    def layout_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        """Yields each reason why the model cannot be split this way, such as a width that the ranks do not divide."""
        return iter(())

    def problems(self, config: RunConfig) -> Iterator[str]:
        """Yields each reason why the model cannot run with these settings.

        By default it refuses the settings that a model would have to implement itself.
        """
        wanted = {
            "precision.fp32_residual": config.precision.fp32_residual,
            "precision.half_softmax": config.precision.half_softmax,
            "hardware.attention": config.hardware.attention != "auto",
        }
        return (f"{self.name} has no use for `{key}`; remove it." for key, is_set in wanted.items() if is_set)
