"""The settings of each family: BERT, GPT and T5."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from .layers import LayerDescription, Rotary
from .marks import RARE, UNSHAPED
from .sections import (
    Activation,
    HeadConfig,
    LatentAttentionConfig,
    LocalRotary,
    MoeConfig,
)
from .transformer import TransformerConfig


class SingleStackConfig(TransformerConfig):
    """The settings that BERT and GPT share: one stack, whose blocks may attend within a sliding window."""

    window: Annotated[PositiveInt | None, UNSHAPED, RARE] = None
    """A sliding window: each token sees this many, itself included; in a BERT, this many on each side."""
    window_pattern: Annotated[str, Field(pattern="^[LG]*L[LG]*$"), UNSHAPED, RARE] = "L"
    """Which blocks are local (L, with the window) and which global (G). It repeats: Gemma 3's is LLLLLG."""
    local_rotary: Annotated[LocalRotary | None, RARE] = None

    def is_local(self, number: int) -> bool:
        """Returns whether that block, counting from 0, attends within the window."""
        return self.window is not None and self.window_pattern[number % len(self.window_pattern)] == "L"

    def _layer(self, number: int) -> LayerDescription:
        layer, own = super()._layer(number), self.local_rotary
        if not self.is_local(number):
            return layer
        rotary = Rotary(self.rotary_width, own.base, own.interpolation, own.scaling) if own else layer.rotary
        return replace(layer, window=self.window, rotary=rotary)

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        """Refuses a window with ALiBi, and settings of local layers that would have no effect."""
        if self.window is None:
            self._refuse_changes("window_pattern", "local_rotary", reason="without a window")
        elif self.has_position_bias:
            raise ValueError("a sliding window cannot be combined with ALiBi; leave one out")
        if self.positions != "rotary":
            self._refuse_changes("local_rotary", reason=f"with {self.positions} positions")
        return self


class BertConfig(SingleStackConfig):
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
    head_activation: Annotated[Activation | None, UNSHAPED, RARE] = None
    """The masked-token head's activation; null is the blocks' with post, and else the exact GELU, as in Megatron."""
    head_bias: Annotated[bool, RARE] = True
    """Give biases to the hidden layers of the masked-token head and of a task's head."""
    output_bias: Annotated[bool, RARE] = True
    """Add a bias to the vocabulary's logits."""
    classifier_pooling: Annotated[Literal["cls", "mean"], RARE] = "cls"
    """Whether a new classifier reads the first token's state, or the mean of all."""
    pooler: bool = False
    """Carry a pretrained pooler, unchanged, where there is no sentence head and no task's head to use it."""
    head: Annotated[HeadConfig | None, RARE] = None

    @property
    def token_head_activation(self) -> Activation:
        """Returns the masked-token head's activation: `head_activation`, or its default."""
        return self.head_activation or (self.activation if self.norm_position == "post" else "gelu")

    def pooling_of(self, kind: str) -> Literal["mean"] | None:
        """Returns the `pooling` that classifier_pooling gives a new head of that kind."""
        return "mean" if self.classifier_pooling == "mean" and kind not in ("tagging", "spans") else None

    @property
    def pooler_name(self) -> str | None:
        """Returns the name of BERT's pooler, the dense layer with tanh on the first token, or None."""
        if self.head and not self.head.embedding:
            return "head.pooler" if self.head.pooler == "tanh" else None
        if self.sentence_head_layers > 1 and not self.head:
            return "sentence_head.layers.0"
        return "pooler" if self.pooler else None


class GptConfig(SingleStackConfig):
    """A causal decoder."""

    has_encoder: ClassVar[bool] = False

    family: Literal["gpt"] = "gpt"
    """Which kind of model this is."""
    moe: Annotated[MoeConfig | None, RARE] = None
    """Mixture-of-experts settings; null is a dense model."""
    end_ids: tuple[NonNegativeInt, ...] = ()
    """Tokens that end a prediction, beside the tokenizer's EOS and end of document."""
    latent: Annotated[LatentAttentionConfig | None, RARE] = None
    head: Annotated[HeadConfig | None, RARE] = None

    def _layer(self, number: int) -> LayerDescription:
        moe = self.moe if number in self.expert_layers else None
        return replace(super()._layer(number), attention="latent" if self.latent else "standard", moe=moe)

    @property
    def head_width(self) -> int:
        """Returns the width of one head's query and key."""
        return self.latent.key_size + self.latent.rotary_size if self.latent else super().head_width

    @property
    def value_width(self) -> int:
        """Returns the width of one head's value."""
        return self.latent.value_size if self.latent else self.head_width

    @property
    def rotary_width(self) -> int:
        """Returns how many channels of each head the rotary embedding rotates."""
        return self.latent.rotary_size if self.latent else super().rotary_width

    @property
    def expert_layers(self) -> Sequence[int]:
        """Returns the numbers of the blocks that have experts, counting from 0."""
        if self.moe is None:
            return ()
        return (
            sorted({*self.moe.layers})
            if self.moe.layers
            else range(self.moe.every - 1, self.num_layers, self.moe.every)
        )

    @property
    def expert_width(self) -> int:
        """Returns one expert's inner width: `moe.ffn_size`, or else that of the dense MLP."""
        return (self.moe and self.moe.ffn_size) or self.ffn_width

    @model_validator(mode="after")
    def _check_latent(self) -> Self:
        """Refuses latent attention without rotary positions, or with sizes that it does not use."""
        if self.latent and self.positions != "rotary":
            raise ValueError("latent attention needs rotary positions; set positions: rotary")
        if self.latent:
            unused = ("num_kv_heads", "head_size", "rotary_fraction", "qkv_bias")
            self._refuse_changes(*unused, reason="with latent attention, whose section has the sizes")
        return self

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        """Refuses experts that fit no block or have unaligned sizes, and heads that need an encoder."""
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
    scale_output: Annotated[bool, UNSHAPED] = False
    """Divide the decoder's output by sqrt(hidden_size) before projecting it, as Google's T5 v1.0 does."""
    final_dropout: bool = False
    """Apply hidden_dropout after each stack's last norm too, as Google's T5 does."""
    decoder_start_id: int | None = Field(None, ge=0)
    """The token that decoding starts from; null takes the tokenizer's BOS."""
    end_ids: tuple[NonNegativeInt, ...] = ()
    """Tokens that end a prediction, beside the tokenizer's EOS and end of document."""

    def layers(self) -> list[LayerDescription]:
        """Returns the descriptions of the encoder's blocks, and then the decoder's."""
        decoder = (self._layer(number) for number in range(self.decoder_layers))
        return [*super().layers(), *(replace(layer, causal=True, cross_attention=True) for layer in decoder)]

    @property
    def decoder_layers(self) -> int:
        """Returns the number of decoder blocks, which by default is the encoder's."""
        return self.num_decoder_layers or self.num_layers

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        """Refuses `share_positions` without learned positions, and a start token outside the vocabulary."""
        if self.positions != "learned":
            self._refuse_changes("share_positions", reason=f"with {self.positions} positions")
        if self.vocab_size and (self.decoder_start_id or 0) >= self.vocab_size:
            raise ValueError(
                f"decoder_start_id ({self.decoder_start_id}) must be below vocab_size ({self.vocab_size})"
            )
        return self


ModelConfig = Annotated[BertConfig | GptConfig | T5Config, Field(discriminator="family")]
