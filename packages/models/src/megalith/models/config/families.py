"""Architectures as data. A config and a seed determine a model's initial weights."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from .sections import Frozen, HeadConfig, MoeConfig, Probability, RotaryScaling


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
    num_heads: PositiveInt
    """Attention heads."""
    num_kv_heads: PositiveInt | None = None
    """Key and value heads, for grouped-query attention; null gives each head its own."""
    head_size: PositiveInt | None = None
    """Width of one attention head; null means hidden_size / num_heads."""
    ffn_size: PositiveInt | None = None
    """Inner width of the MLP; null means 4 x hidden_size."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding table; null takes the tokenizer's size."""
    positions: Literal["learned", "rotary", "relative", "alibi", "none"] = "learned"
    """How a token's position is told: a learned table, rotary embeddings, T5's relative bias, ALiBi, or not at all."""
    max_positions: PositiveInt = 512
    """Longest sequence, and the rows of the learned position table. Relative positions have no limit."""
    rotary_base: PositiveFloat = 10000
    """Base of the rotary frequencies."""
    rotary_fraction: float = Field(1.0, gt=0, le=1)
    """Share of each head's channels that rotary positions turn."""
    rotary_interpolation: PositiveFloat = 1.0
    """Rotary positions are divided by this, to stretch a model over longer sequences."""
    rotary_scaling: RotaryScaling | None = None
    relative_buckets: PositiveInt = 32
    """Distance buckets of the relative position bias."""
    relative_max_distance: PositiveInt = 128
    """Distance beyond which the relative position bias stops changing."""
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    """Kind of normalisation."""
    norm_position: Literal["pre", "post", "stream"] = "pre"
    """pre: norms before each branch and at the end. post: after each add. stream: as pre, on the residual too."""
    embedding_norm: bool | None = None
    """A norm on the embeddings; null has one only with post."""
    norm_weights: bool = True
    """Give the norms a learned scale, and a layernorm its bias."""
    qk_norm: bool = False
    """Norm each head's queries and keys, before any rotary positions."""
    norm_epsilon: PositiveFloat = 1e-5
    """Added to the variance in each norm."""
    activation: Literal["gelu", "gelu_tanh", "relu", "squared_relu", "silu"] = "gelu_tanh"
    """The MLP's activation; gelu is exact and gelu_tanh is its approximation."""
    gated: bool = False
    """Multiply the activation by a second projection (silu gives SwiGLU, gelu GEGLU)."""
    bias: bool = True
    """Give the blocks' linear layers biases."""
    qkv_bias: bool = False
    """Give the queries, keys and values biases even without `bias`."""
    branches: Literal["sequential", "parallel", "parallel_one_norm"] = "sequential"
    """Whether the MLP follows attention or runs beside it, behind a norm of its own or the same one."""
    scale_attention: bool = True
    """Divide attention scores by the square root of the head size."""
    scale_by_layer: bool = False
    """Multiply a position bias, and unscaled scores, by the block's number, as NeMo's layer scaling does."""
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
    logit_softcap: PositiveFloat | None = None
    """The vocabulary's logits z become cap x tanh(z / cap)."""
    z_loss: float = Field(0, ge=0)
    """Weight of the logits' squared log-sum-exp, which is logged as `z_loss` and stays out of val_loss."""
    hf_type: str | None = None
    """The model_type that an export to Hugging Face takes if it can; null takes the first that fits."""

    @property
    def kv_heads(self) -> int:
        """num_kv_heads, with its default filled in."""
        return self.num_kv_heads or self.num_heads

    @property
    def head_width(self) -> int:
        """head_size, with its default filled in."""
        return self.head_size or self.hidden_size // self.num_heads

    @property
    def ffn_width(self) -> int:
        """ffn_size, with its default filled in."""
        return self.ffn_size or 4 * self.hidden_size

    @property
    def rotary_width(self) -> int:
        """Channels of each head that rotary positions turn."""
        return int(self.head_width * self.rotary_fraction)

    @property
    def has_position_bias(self) -> bool:
        return self.positions in ("relative", "alibi")

    @property
    def norms_embeddings(self) -> bool:
        """embedding_norm, with its default filled in."""
        return self.norm_position == "post" if self.embedding_norm is None else self.embedding_norm

    @property
    def has_qkv_bias(self) -> bool:
        return self.bias or self.qkv_bias

    @property
    def position_limit(self) -> int | None:
        """The longest sequence that the model takes, or None if it takes any."""
        return None if self.positions == "relative" else self.max_positions

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.head_size is None and self.hidden_size % self.num_heads:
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
        if self.branches != "sequential" and (self.norm_position != "pre" or isinstance(self, T5Config)):
            raise ValueError("parallel branches are for a BERT or a GPT with norm_position pre")
        if self.scale_attention and not self.has_position_bias:
            self._refuse_changes("scale_by_layer", reason="on scaled scores with no position bias")
        return self

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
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
        elif not isinstance(self, T5Config):
            raise ValueError("positions: relative is for T5 only; use learned or rotary")
        elif not 2 <= self.relative_buckets // 2 < self.relative_max_distance:
            raise ValueError(
                f"relative_buckets ({self.relative_buckets}) must be at least 4, and less than twice "
                f"relative_max_distance ({self.relative_max_distance})"
            )
        else:
            self._refuse_changes("max_positions", reason=f"{reason}, which take any length")
        return self


class BertConfig(TransformerConfig):
    """An encoder with a masked-token head and, optionally, a two-way sentence head."""

    has_decoder: ClassVar[bool] = False

    family: Literal["bert"] = "bert"
    """Which kind of model this is."""
    token_types: int = Field(2, ge=0)
    """Rows of the segment embedding table; 0 leaves it out."""
    sentence_head_layers: int = Field(2, ge=0)
    """Linear layers in the sentence-pair head, with tanh between them; 0 leaves the head out."""
    token_head_layers: NonNegativeInt = 1
    """Hidden layers in the masked-token head, before the vocabulary projection; 0 leaves the head out."""
    pooler: bool = False
    """Carry a pretrained pooler, unchanged, where there is no sentence head and no task's head to use it."""
    head: HeadConfig | None = None

    @property
    def pooler_name(self) -> str | None:
        """The module that is BERT's pooler, a dense layer with tanh on the first token; None if there is none."""
        if self.head and not self.head.embedding:
            return "head.pooler" if self.head.pooler == "tanh" else None
        if self.sentence_head_layers > 1 and not self.head:
            return "sentence_head.layers.0"
        return "pooler" if self.pooler else None


class GptConfig(TransformerConfig):
    """A causal decoder."""

    has_encoder: ClassVar[bool] = False

    family: Literal["gpt"] = "gpt"
    """Which kind of model this is."""
    moe: MoeConfig | None = None
    """Mixture-of-experts settings; null is a dense model."""
    end_ids: tuple[NonNegativeInt, ...] = ()
    """Tokens that end a prediction, beside the tokenizer's EOS and end of document."""
    window: PositiveInt | None = None
    """A sliding window: each token sees this many, itself included."""
    head: HeadConfig | None = None

    @property
    def expert_layers(self) -> Sequence[int]:
        """The blocks that have experts, counting from 0."""
        if self.moe is None:
            return ()
        return (
            sorted({*self.moe.layers})
            if self.moe.layers
            else range(self.moe.every - 1, self.num_layers, self.moe.every)
        )

    @property
    def expert_width(self) -> int:
        """moe.ffn_size, with its default filled in."""
        return (self.moe and self.moe.ffn_size) or self.ffn_width

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.moe and not self.expert_layers:
            raise ValueError(
                f"moe.every ({self.moe.every}) exceeds num_layers ({self.num_layers}), so no block would "
                "have experts; lower it"
            )
        if self.moe and self.expert_layers[-1] >= self.num_layers:
            raise ValueError(f"moe.layers count from 0, and must be below num_layers ({self.num_layers})")
        if self.moe and (self.hidden_size % 8 or self.expert_width % 8):
            raise ValueError(
                f"the experts' grouped products need hidden_size ({self.hidden_size}) and ffn_size "
                f"({self.expert_width}) to be multiples of 8; round them up"
            )
        if self.window and self.has_position_bias:
            raise ValueError("a sliding window cannot be combined with ALiBi; leave one out")
        if self.head and self.head.kind in ("tagging", "spans"):
            raise ValueError(f"a {self.head.kind} head needs an encoder, and a GPT sees no later token")
        return self


class T5Config(TransformerConfig):
    """An encoder and a decoder that share their token embeddings."""

    family: Literal["t5"] = "t5"
    """Which kind of model this is."""
    num_decoder_layers: PositiveInt | None = None
    """Decoder blocks; null means num_layers."""
    share_positions: bool = False
    """The decoder uses the encoder's table of learned positions, as in Megatron's T5."""
    output_bias: bool = True
    """Add a bias to the logits."""
    scale_output: bool = False
    """Divide the decoder's output by sqrt(hidden_size) before projecting it, as Google's T5 v1.0 does."""
    final_dropout: bool = False
    """Apply hidden_dropout after each stack's last norm too, as Google's T5 does."""
    decoder_start_id: int | None = Field(None, ge=0)
    """The token that decoding starts from; null takes the tokenizer's BOS."""
    end_ids: tuple[NonNegativeInt, ...] = ()
    """Tokens that end a prediction, beside the tokenizer's EOS and end of document."""

    @property
    def decoder_layers(self) -> int:
        """num_decoder_layers, with its default filled in."""
        return self.num_decoder_layers or self.num_layers

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.positions != "learned":
            self._refuse_changes("share_positions", reason=f"with {self.positions} positions")
        if self.vocab_size and (self.decoder_start_id or 0) >= self.vocab_size:
            raise ValueError(
                f"decoder_start_id ({self.decoder_start_id}) must be below vocab_size ({self.vocab_size})"
            )
        return self


ModelConfig = Annotated[BertConfig | GptConfig | T5Config, Field(discriminator="family")]
