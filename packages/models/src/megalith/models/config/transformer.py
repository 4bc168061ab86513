"""The settings that all families share. A config and a seed determine a model's initial weights."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from .layers import LayerDescription, Rotary
from .marks import RARE, UNSHAPED
from .sections import (
    Activation,
    Frozen,
    Probability,
    RotaryScaling,
)


class TransformerConfig(Frozen):
    """What all families share. The defaults are Megatron's."""

    has_encoder: ClassVar[bool] = True
    """Whether it reads a text in both directions."""
    has_decoder: ClassVar[bool] = True
    """Whether it writes text."""

    num_layers: PositiveInt
    """Transformer blocks (in T5, those of the encoder)."""
    hidden_size: PositiveInt
    """Width of the residual stream."""
    num_heads: Annotated[PositiveInt, UNSHAPED]
    """Attention heads."""
    num_kv_heads: PositiveInt | None = None
    """Key and value heads, for grouped-query attention; null gives each head its own."""
    head_size: PositiveInt | None = None
    """Width of one attention head; null means hidden_size / num_heads."""
    ffn_size: PositiveInt | None = None
    """Inner width of the MLP; null means 4 x hidden_size."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding table; null takes the tokenizer's size."""
    positions: Annotated[Literal["learned", "rotary", "relative", "alibi", "none"], UNSHAPED] = "learned"
    """How a token's position is told: a learned table, rotary embeddings, T5's relative bias, ALiBi, or not at all."""
    max_positions: PositiveInt = 512
    """Longest sequence, and the rows of the learned position table. Relative positions have no limit."""
    rotary_base: Annotated[PositiveFloat, UNSHAPED] = 10000
    """Base of the rotary frequencies."""
    rotary_fraction: Annotated[float, UNSHAPED] = Field(1.0, gt=0, le=1)
    """Share of each head's channels that rotary positions turn."""
    rotary_interpolation: Annotated[PositiveFloat, UNSHAPED] = 1.0
    """Rotary positions are divided by this, to stretch a model over longer sequences."""
    rotary_scaling: Annotated[RotaryScaling | None, RARE] = None
    relative_buckets: PositiveInt = 32
    """Distance buckets of the relative position bias."""
    relative_max_distance: Annotated[PositiveInt, UNSHAPED] = 128
    """Distance beyond which the relative position bias stops changing."""
    norm: Annotated[Literal["layernorm", "rmsnorm", "rmsnorm1p"], UNSHAPED] = "layernorm"
    """Kind of normalisation; rmsnorm1p is Gemma's, which multiplies by 1 + weight."""
    norm_position: Annotated[Literal["pre", "post", "stream"], UNSHAPED] = "pre"
    """pre: norms before each branch and at the end. post: after each add. stream: as pre, on the residual too."""
    embedding_norm: bool | None = None
    """A norm on the embeddings; null has one only with post."""
    norm_weights: Annotated[bool, RARE] = True
    """Give the norms a learned scale, and a layernorm its bias."""
    norm_bias: Annotated[bool, RARE] = True
    """Give a layernorm that has weights a bias too."""
    first_norm: Annotated[bool, RARE] = True
    """The first block has a norm before attention; ModernBERT's follows the embeddings' norm, and has none."""
    output_norms: Annotated[bool, RARE] = False
    """Also norm each branch's output before the residual add, as Gemma does."""
    qk_norm: Annotated[bool, UNSHAPED, RARE] = False
    """Norm each head's queries and keys, before any rotary positions; with latent attention, their latents."""
    norm_epsilon: Annotated[PositiveFloat, UNSHAPED] = 1e-5
    """Added to the variance in each norm."""
    activation: Annotated[Activation, UNSHAPED] = "gelu_tanh"
    """The MLP's activation; gelu is exact and gelu_tanh is its approximation."""
    gated: bool = False
    """Multiply the activation by a second projection (silu gives SwiGLU, gelu GEGLU)."""
    bias: bool = True
    """Give the blocks' linear layers biases."""
    qkv_bias: bool = False
    """Give the queries, keys and values biases even without `bias`."""
    branches: Annotated[Literal["sequential", "parallel", "parallel_one_norm"], UNSHAPED, RARE] = "sequential"
    """Whether the MLP follows attention or runs beside it, behind a norm of its own or the same one."""
    scale_attention: Annotated[bool, UNSHAPED] = True
    """Divide attention scores by the square root of the head size."""
    attention_scale: Annotated[PositiveFloat | None, UNSHAPED, RARE] = None
    """Multiply attention scores by this instead."""
    scale_by_layer: Annotated[bool, UNSHAPED, RARE] = False
    """Multiply a position bias, and unscaled scores, by the block's number, as NeMo's layer scaling does."""
    scale_embeddings: Annotated[bool, UNSHAPED, RARE] = False
    """Multiply the token embeddings by the square root of hidden_size, as Gemma does."""
    tie_embeddings: bool = True
    """Use the embedding table as the output projection."""
    hidden_dropout: Probability = 0.1
    """Dropout on the embeddings and on each branch before its residual add."""
    embedding_dropout: Probability | None = None
    """Dropout on the embeddings; null is hidden_dropout."""
    attention_dropout: Probability = 0.1
    """Dropout on attention probabilities."""
    ffn_dropout: Probability = 0.0
    """Dropout inside the MLP, after the activation."""
    init_std: PositiveFloat = 0.02
    """Standard deviation of the initial weights."""
    scaled_init: bool = True
    """Divide init_std by sqrt(2 x layers) for the matrices that write to the residual stream."""
    zero_init: bool = False
    """Start those matrices at zero instead."""
    embedding_init_std: PositiveFloat | None = None
    """Standard deviation of the initial token and position tables; null is init_std."""
    logit_softcap: Annotated[PositiveFloat | None, UNSHAPED, RARE] = None
    """The vocabulary's logits z become cap x tanh(z / cap)."""
    z_loss: float = Field(0, ge=0)
    """Weight of the logits' squared log-sum-exp, which is logged as `z_loss` and stays out of val_loss."""
    hf_type: str | None = None
    """The model_type that an export to Hugging Face takes if it can; null takes the first that fits."""

    def layers(self) -> list[LayerDescription]:
        """Returns the description of each block, in the order in which they run."""
        return [self._layer(number) for number in range(self.num_layers)]

    def _layer(self, number: int) -> LayerDescription:
        """Returns the description of a stack's block, counting from 0. A family changes what it adds."""
        bias_scale = number + 1.0 if self.scale_by_layer else 1.0
        return LayerDescription(
            attention="standard",
            causal=not self.has_encoder,
            window=None,
            rotary=self.rotary,
            scale=(self.attention_scale or self.head_width**-0.5) if self.scale_attention else bias_scale,
            bias_scale=bias_scale,
            cross_attention=False,
            moe=None,
            attention_norm=self.first_norm or number > 0,
            mlp_norm=self.branches != "parallel_one_norm",
            output_norms=self.output_norms,
        )

    @property
    def rotary(self) -> Rotary | None:
        """Returns the rotary embedding of the layers that have none of their own, or None with other positions."""
        if self.positions != "rotary":
            return None
        return Rotary(self.rotary_width, self.rotary_base, self.rotary_interpolation, self.rotary_scaling)

    @property
    def kv_heads(self) -> int:
        """Returns the number of key and value heads, which by default is `num_heads`."""
        return self.num_kv_heads or self.num_heads

    @property
    def head_width(self) -> int:
        """Returns the width of one head's query and key, by default `hidden_size / num_heads`."""
        return self.head_size or self.hidden_size // self.num_heads

    @property
    def value_width(self) -> int:
        """Returns the width of one head's value."""
        return self.head_width

    @property
    def ffn_width(self) -> int:
        """Returns the MLP's inner width, by default four times `hidden_size`."""
        return self.ffn_size or 4 * self.hidden_size

    @property
    def rotary_width(self) -> int:
        """Returns how many channels of each head the rotary embedding rotates."""
        return int(self.head_width * self.rotary_fraction)

    @property
    def has_position_bias(self) -> bool:
        """Returns whether positions enter as a bias on the attention scores."""
        return self.positions in ("relative", "alibi")

    @property
    def norms_embeddings(self) -> bool:
        """Returns whether a norm follows the embeddings, which by default it does in a post-norm model."""
        return self.norm_position == "post" if self.embedding_norm is None else self.embedding_norm

    @property
    def has_qkv_bias(self) -> bool:
        """Returns whether the projections to queries, keys and values have biases."""
        return self.bias or self.qkv_bias

    @property
    def position_limit(self) -> int | None:
        """Returns the length of the longest sequence that the model takes, or None if it takes any."""
        return None if self.positions == "relative" else self.max_positions

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        """Refuses head counts that do not divide the hidden size or each other."""
        if self.head_size is None and not getattr(self, "latent", None) and self.hidden_size % self.num_heads:
            raise ValueError(
                f"hidden_size ({self.hidden_size}) is not a multiple of num_heads ({self.num_heads}); "
                "change one of them, or set head_size"
            )
        if self.num_heads % self.kv_heads:
            raise ValueError(
                f"num_kv_heads ({self.num_kv_heads}) does not divide num_heads ({self.num_heads}); "
                "choose a divisor"
            )
        return self

    @model_validator(mode="after")
    def _check_block(self) -> Self:
        """Refuses settings of branches, norms and attention scales that conflict or would have no effect."""
        if self.branches != "sequential" and (
            self.norm_position != "pre" or (self.has_encoder and self.has_decoder)
        ):
            raise ValueError("parallel branches are for a BERT or a GPT with norm_position pre")
        if self.norm_position != "pre":
            self._refuse_changes(
                "first_norm", "output_norms", reason=f"with norm_position {self.norm_position}"
            )
        if self.norm != "layernorm" or not self.norm_weights:
            self._refuse_changes("norm_bias", reason="unless the norm is a layernorm with weights")
        if self.norm == "rmsnorm1p" and not self.norm_weights:
            raise ValueError("without norm_weights, rmsnorm1p is rmsnorm; use that")
        if not self.scale_attention:
            self._refuse_changes("attention_scale", reason="without scale_attention")
        if self.scale_attention and not self.has_position_bias:
            self._refuse_changes("scale_by_layer", reason="on scaled scores with no position bias")
        return self

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        """Refuses settings that belong to another kind of positions, and sizes that this kind cannot use."""
        reason = f"with {self.positions} positions"
        if self.positions != "rotary":
            self._refuse_changes(
                "rotary_base", "rotary_fraction", "rotary_interpolation", "rotary_scaling", reason=reason
            )
        elif self.rotary_width == 0 or self.rotary_width % 2:
            raise ValueError(
                f"rotary_fraction x head_size is {self.rotary_width}, but rotary positions turn pairs of "
                "channels; make it even and at least 2"
            )
        if self.positions != "relative":
            self._refuse_changes("relative_buckets", "relative_max_distance", reason=reason)
        elif not (self.has_encoder and self.has_decoder):
            raise ValueError("positions: relative is for T5 only; use learned or rotary")
        elif not 2 <= self.relative_buckets // 2 < self.relative_max_distance:
            raise ValueError(
                f"relative_buckets ({self.relative_buckets}) must be at least 4, and less than twice "
                f"relative_max_distance ({self.relative_max_distance})"
            )
        else:
            self._refuse_changes("max_positions", reason=f"{reason}, which take any length")
        return self
