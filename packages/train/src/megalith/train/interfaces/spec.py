"""What the trainer needs to know of any model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import Tensor, nn

from megalith.models import Filler, ModelConfig
from megalith.parallel import Plan
from megalith.train.config.layout import ParallelConfig
from megalith.train.config.run import RunConfig

if TYPE_CHECKING:
    from megalith.train.interfaces.transform import Transform

Role = Literal["matrix", "embedding", "head", "norm", "bias"]


class Prepared(NamedTuple):
    """One micro-batch, on the host."""

    inputs: Mapping[str, Any]
    """For `model(**inputs)`. Its tensors, nested or not, are moved to the device."""
    counts: Mapping[str, float]
    """How many terms each of the spec's `losses` has, or their summed weights. A step's total below 1 counts as 1."""
    work: Mapping[str, int] = {}
    """The amount of each kind of the spec's `work`."""


class Stages(ABC):
    """How a model runs in a pipeline, where each stage is a range of the layout's blocks.

    `model(**inputs, **received, stage=blocks)` runs only those, with what comes before the first or after the last.
    It returns its own loss terms, and the activations that it made for later stages.
    """

    carries: Sequence[str] = ("hidden",)
    """The names of those activations."""
    split_by_sequence: Sequence[str] = ()
    """Those of which, under sequence or context parallelism, a rank has only its share of the rows."""
    encoder_blocks: int | None = None
    """How many blocks an encoder has, where a decoder follows."""

    @abstractmethod
    def holds(self, stage: range) -> Collection[str]:
        """The parameters and buffers that a stage uses, by name. Each needs some stage."""

    @abstractmethod
    def receives(self, inputs: Mapping[str, Any], stage: range) -> Mapping[str, Sequence[int]]:
        """The shape of each activation that a stage after the first is given."""

    def block_result(self, x: Tensor) -> Any:
        """What a block returns if it changes nothing; for running the whole model in an evaluation."""
        return x


@dataclass
class Layout:
    """The parts of a built model. Each that is declared allows more settings; `check` refuses the others."""

    blocks: Sequence[nn.Module] = ()
    """What is sharded, recomputed, offloaded and compiled as one. Every pass must run them all."""
    roles: Mapping[str, Role] = field(default_factory=dict)
    """By parameter name. Otherwise the module's type tells, and a vector that is no bias counts as a norm's."""
    fused_rows: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By name, for a weight down whose rows matrices take turns, as Q, K and V do: the rows of each in a turn."""
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    """Further outputs, as zeros of their shape and type. Each is summed over the step, and logged."""
    tensor_plan: Plan | None = None
    """For `parallel.tensor`: styles of `megalith.parallel` by module name."""
    sequence_plan: Plan | None = None
    """The same, with `parallel.sequence`."""
    context_plan: Callable[[int], Plan] | None = None
    """For `parallel.context`, given the sequence-parallel ranks. Its ranks' mean output must be one rank's."""
    stages: Stages | None = None
    """For `parallel.pipeline`."""
    experts: Sequence[nn.Module] = ()
    """For `parallel.expert`, as `megalith.parallel.ParallelModel` takes them."""
    attentions: Sequence[nn.Module] = ()
    """What selective recomputation runs again."""
    group_blocks: Callable[[int], Sequence[nn.Module]] | None = None
    """For recomputing so many blocks as one: gives the modules `f({number: block}, ...)` that then run them."""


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
    """Those among them that are no measure of the model, and stay out of `val_loss`."""
    perplexity_loss: str | None = None
    """The one whose exponential is a perplexity."""
    work: Sequence[str] = ()
    """What `prepare` counts, for `flops` and the task's `tokens`, which reads `padded` and `real`."""
    config: ModelConfig | None = None
    """Set if this is one of Megalith's own architectures."""
    needs_autocast = True
    """Whether it does so even with `precision.half_weights`, as a model with fp32 inputs does."""
    uses_every_parameter = False
    """Whether every pass does, which saves looking for those without a gradient."""
    recordable = False
    """Whether CUDA graphs can record its passes: they never read a tensor on the host, and branch only on shapes."""
    fillers: Mapping[str, Filler] = {}
    """How each input that a task adds to those of `megalith.models` grows when a batch is rounded."""
    frozen_models: Mapping[str, FrozenModel] = {}
    """The models whose outputs this one takes as inputs, by the names of those inputs."""

    @property
    def name(self) -> str:
        """For messages."""
        return type(self).__name__

    @abstractmethod
    def build(self) -> nn.Module:
        """On the CPU, where the generators are seeded alike on every rank; or, to save memory, on "meta"."""

    def initial_weights(self, seed: int) -> Mapping[str, Tensor]:
        """Whole tensors for the parameters that are on "meta". They are asked for one at a time."""
        return {}

    @abstractmethod
    def prepare(self, batch: Any) -> Prepared:
        """Takes what the samples' `batch` gives. It runs in the background."""

    def prepare_evaluation(self, batch: Any) -> Prepared:
        """Does what `prepare` does, for validation or the test. It may leave out what only training needs."""
        return self.prepare(batch)

    def rounded(self, inputs: Mapping[str, Any], sample_length: int) -> Mapping[str, Any]:
        """Returns prepared inputs in one of a few sizes, for CUDA graphs. They must give the same sums and gradients.

        `sample_length` is the task's. This is called only if the spec is `recordable`, and runs in the background.
        """
        return inputs

    def layout(self, model: Any) -> Layout:
        return Layout()

    def transforms(self, config: RunConfig) -> Sequence["Transform"]:
        """Its own, beside those that the settings ask for."""
        return []

    def after_step(self, model: Any, statistics: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Follows each update on every rank, with the global batch's statistics on the device. It may set buffers."""

    def flops(self, work: Mapping[str, float]) -> float | None:
        """Of a step's two passes, for the logged `mfu`."""
        return None

    def layout_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        """Why these sizes do not suit the model, such as a width that they do not divide."""
        return iter(())

    def problems(self, config: RunConfig) -> Iterator[str]:
        """Why the model cannot have these settings. This refuses those that only a model itself can honour."""
        wanted = {
            "precision.fp32_residual": config.precision.fp32_residual,
            "precision.half_softmax": config.precision.half_softmax,
            "hardware.attention": config.hardware.attention != "auto",
            "hardware.cuda_graphs": config.hardware.cuda_graphs,
        }
        return (f"{self.name} has no use for `{key}`; remove it." for key, is_set in wanted.items() if is_set)
