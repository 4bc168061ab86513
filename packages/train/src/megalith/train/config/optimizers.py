"""Settings of each optimizer, and the rates and decay of each role of parameter."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, NonNegativeFloat, PositiveFloat, Tag, model_validator

from megalith.train.config.section import PluginSection, Section, tag_of

_Beta = Annotated[float, Field(ge=0, lt=1)]


class RoleConfig(Section):
    """Overrides the rate and the weight decay for the parameters of one role."""

    lr: NonNegativeFloat | None = None
    """The peak rate of the parameters of this role; null is optimizer.lr."""
    min_lr: NonNegativeFloat | None = None
    """The rate that this role decays to; null is the same share of its peak as schedule.min_lr is of optimizer.lr."""
    weight_decay: NonNegativeFloat | None = None
    """The weight decay of this role; null leaves it to optimizer.weight_decay and decay_all."""


class Roles(Section):
    """Holds the overrides for each role that a parameter can have."""

    matrix: RoleConfig = RoleConfig()
    embedding: RoleConfig = RoleConfig()
    head: RoleConfig = RoleConfig()
    norm: RoleConfig = RoleConfig()
    bias: RoleConfig = RoleConfig()


class _Optimizer(Section):
    """The settings that every optimizer has."""

    lr: NonNegativeFloat
    """The peak learning rate."""
    clip: NonNegativeFloat = 1.0
    """Cap on the global L2 norm of the gradients; 0 is no cap."""


class BuiltInOptimizer(_Optimizer):
    """Holds the settings that all of Megalith's own optimizers have."""

    weight_decay: NonNegativeFloat = 0.01
    """Decoupled weight decay. Adafactor's default is 0."""
    decay_all: bool = False
    """Decay biases and norm parameters too."""
    centred_norms: bool = False
    """With decay_all, a norm's scale decays toward 1 and not 0. That is all that layernorm1p changes."""
    roles: Roles = Roles()

    def decay_of(self, role: str) -> float:
        """Returns the weight decay of the parameters of a role."""
        own: float | None = getattr(self.roles, role).weight_decay
        usual = self.weight_decay if self.decay_all or role not in ("bias", "norm") else 0.0
        return usual if own is None else own

    def is_centred(self, role: str) -> bool:
        """Returns whether the parameters of a role decay toward 1 and not 0."""
        return self.centred_norms and role == "norm" and self.decay_of(role) > 0

    @model_validator(mode="before")
    @classmethod
    def _without_removed(cls, values: Any) -> Any:
        """Drops other optimizers' options that are null, so that a command line can change a file's `kind`."""
        if not isinstance(values, dict):
            return values
        others = {
            name
            for kind in (AdamWConfig, MuonConfig, LambConfig, AdafactorConfig)
            for name in kind.model_fields
        }
        others -= cls.model_fields.keys()
        return {name: value for name, value in values.items() if value is not None or name not in others}

    @model_validator(mode="after")
    def _floors_below_peaks(self) -> Self:
        """Refuses a role whose minimum learning rate is above its peak."""
        for role, own in self.roles:
            peak = self.lr if own.lr is None else own.lr
            if (own.min_lr or 0) > peak:
                raise ValueError(
                    f"`optimizer.roles.{role}.min_lr` ({own.min_lr}) is above that role's peak rate ({peak}); lower it"
                )
        return self


class AdamMoments(BuiltInOptimizer):
    """Holds the settings of the optimizers that keep Adam's two running means."""

    beta1: _Beta = 0.9
    """Decay of the gradient's running mean. Adafactor's default is 0, which keeps none."""
    beta2: _Beta = 0.999
    """Decay of the squared gradient's running mean. Not for Adafactor."""
    epsilon: PositiveFloat = 1e-8
    """Added to the update's denominator. LAMB's default is 1e-6; Adafactor adds 1e-30 to squared gradients."""


class AdamWConfig(AdamMoments):
    """Holds the settings of AdamW."""

    kind: Literal["adamw"] = "adamw"
    """adamw, muon, lamb, adafactor, or module:Class for your own, which takes lr, clip and its own options."""
    decay_in_gradient: bool = False
    """adamw: add the decay to the gradient, as plain Adam does."""


class MuonConfig(AdamMoments):
    """Holds the settings of Muon, which updates the matrices, and of the AdamW that updates the rest."""

    kind: Literal["muon"]
    momentum: _Beta = 0.95
    """muon: decay of the matrices' running mean. The betas and epsilon are for the other parameters' AdamW."""
    nesterov: bool = True
    """muon: use Nesterov's momentum."""
    scale: Literal["adamw", "shape", "spectral", "unit_rms"] = "adamw"
    """muon: an update's size. adamw: 0.2 sqrt(max(out, in)), so that AdamW's rate carries over. shape:
    sqrt(max(1, out / in)). spectral: sqrt(max(out, in)). unit_rms: sqrt(out / in)."""
    scale_factor: PositiveFloat = 1.0
    """muon: multiplies the size that optimizer.scale gives an update."""
    split_qkv: bool = True
    """muon: treat the queries, keys and values of a fused projection as three matrices."""
    iterations: int = Field(5, ge=1, le=100)
    """muon: Newton-Schulz steps that orthogonalise an update."""
    coefficients: Literal["simple", "quintic"] = "simple"
    """muon: the Newton-Schulz coefficients. simple is torch's, the same at each step; quintic is Megatron's five."""
    iteration_dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """muon: the type of the Newton-Schulz steps. auto is precision.dtype, but fp32 in place of fp16 on a CPU. In bf16,
    layouts differ by about 1% of an update."""


class LambConfig(AdamMoments):
    """Holds the settings of LAMB."""

    kind: Literal["lamb"]
    epsilon: PositiveFloat = 1e-6
    bias_correction: bool = True
    """lamb: correct the running means for their start at zero."""
    trust: Literal["weights", "decayed", "all"] = "weights"
    """lamb: whose steps are sized by their norm: all but biases and norms, those with weight decay, or all."""


class AdafactorConfig(BuiltInOptimizer):
    """Holds the settings of Adafactor."""

    kind: Literal["adafactor"]
    weight_decay: NonNegativeFloat = 0
    beta1: _Beta = 0
    epsilon: PositiveFloat = 1e-30
    decay_rate: float = Field(-0.8, le=0)
    """adafactor: step t has the weight t ** decay_rate in the running mean of squared gradients."""
    update_clip: PositiveFloat = 1.0
    """adafactor: cap on the root mean square of a tensor's update, before the rate."""
    scale_parameter: bool = True
    """adafactor: multiply each tensor's rate by its root mean square."""
    min_parameter_scale: NonNegativeFloat = 1e-3
    """adafactor: the least factor of scale_parameter, which lets a tensor of zeros move."""
    relative_step: bool = True
    """adafactor: cap the scheduled rate at 1 / sqrt(step)."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.scale_parameter:
            self.refuse_changed("optimizer", ("min_parameter_scale",), "needs `optimizer.scale_parameter`")
        return self


class PluginOptimizer(_Optimizer, PluginSection):
    """Names an optimizer of the user's own, with its options."""

    model_config = PluginSection.model_config


def _optimizer_tag(section: object) -> object:
    return tag_of(section, "adamw")


OptimizerConfig = Annotated[
    Annotated[AdamWConfig, Tag("adamw")]
    | Annotated[MuonConfig, Tag("muon")]
    | Annotated[LambConfig, Tag("lamb")]
    | Annotated[AdafactorConfig, Tag("adafactor")]
    | Annotated[PluginOptimizer, Tag("plug-in")],
    Discriminator(_optimizer_tag),
]
