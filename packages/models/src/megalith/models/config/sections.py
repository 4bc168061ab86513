"""The sections inside a model's config: rotary scaling, latent attention, experts, and a task's head."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from .marks import UNSHAPED

Activation = Literal["gelu", "gelu_tanh", "relu", "squared_relu", "silu"]
Probability = Annotated[float, Field(ge=0, lt=1)]


class Frozen(BaseModel):
    """The base of every config: it is immutable, and rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def _refuse_changes(self, *fields: str, reason: str) -> None:
        """Raises if any of these fields differs from its default. A config that is written out in full passes."""
        for field in fields:
            if getattr(self, field) != type(self).model_fields[field].default:
                raise ValueError(f"{field} has no effect {reason}; leave it out")


class RotaryScaling(Frozen):
    """Stretches the slow rotary frequencies over a longer context, and keeps the fast ones."""

    kind: Annotated[Literal["llama3", "yarn"], UNSHAPED]
    """Llama 3's rule, or YaRN's."""
    factor: Annotated[PositiveFloat, UNSHAPED]
    """The slowest frequencies are divided by this."""
    original_positions: Annotated[PositiveInt, UNSHAPED]
    """The context that the model first had."""
    slow_turns: PositiveFloat = 1
    """Channels that turn less often than this within that context are stretched in full."""
    fast_turns: PositiveFloat | None = None
    """Those that turn more often are kept; null is 4 for llama3, and 32 for yarn."""
    attention_factor: PositiveFloat | None = None
    """yarn: multiplies the turned queries and keys; null is 0.1 ln(factor) + 1."""
    truncate: bool = True
    """yarn: round the two limits to whole channels."""

    @property
    def kept_turns(self) -> float:
        """Returns `fast_turns`, or its default for this kind of scaling."""
        return self.fast_turns or (4 if self.kind == "llama3" else 32)

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        """Refuses YaRN's settings with Llama 3's scaling, and frequency limits in the wrong order."""
        if self.kind == "llama3":
            self._refuse_changes("attention_factor", "truncate", reason="with llama3 scaling")
        if self.slow_turns >= self.kept_turns:
            raise ValueError(f"slow_turns ({self.slow_turns}) must be below fast_turns ({self.kept_turns})")
        return self


class LocalRotary(Frozen):
    """The rotary embedding of the blocks that have the window, where it differs from that of the global blocks."""

    base: Annotated[PositiveFloat, UNSHAPED] = 10000
    """Base of their rotary frequencies."""
    interpolation: Annotated[PositiveFloat, UNSHAPED] = 1.0
    """Their positions are divided by this."""
    scaling: RotaryScaling | None = None


class LatentAttentionConfig(Frozen):
    """Multi-head latent attention, as in DeepSeek-V3: keys and values are projected up from a narrow latent vector."""

    query_rank: PositiveInt | None = None
    """Width of the queries' latent; null projects them straight from the input."""
    kv_rank: PositiveInt = 512
    """Width of the latent of the keys and values."""
    key_size: PositiveInt = 128
    """Channels of each head's query and key that have no positions."""
    rotary_size: PositiveInt = Field(64, multiple_of=2)
    """Their further channels, with rotary positions. All heads share this part of the key."""
    value_size: PositiveInt = 128
    """Width of each head's value."""
    interleaved: Annotated[bool, UNSHAPED] = True
    """Rotate neighbouring channels as pairs, and not each channel with the one half-way along."""


class MoeConfig(Frozen):
    """Experts that replace the MLP in some blocks."""

    num_experts: PositiveInt
    """Experts in each expert layer."""
    every: PositiveInt = 2
    """Every this-many-th block has experts, counting from 1."""
    layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    """The blocks that have experts, counting from 0, in place of `every`."""
    ffn_size: PositiveInt | None = None
    """Inner width of an expert; null is that of the model's MLP."""
    router: Annotated[Literal["topk", "expert_choice"], UNSHAPED] = "topk"
    """topk: tokens choose experts. expert_choice: experts choose tokens, which is not causal."""
    top_k: Annotated[PositiveInt, UNSHAPED] = 1
    """Experts that each token is sent to."""
    groups: Annotated[PositiveInt, UNSHAPED] = 1
    """Grouped routing: the experts form this many equal groups, and a token chooses among its best groups only."""
    top_groups: Annotated[PositiveInt, UNSHAPED] = 1
    """The groups that a token may choose from."""
    group_score_experts: Annotated[PositiveInt | None, UNSHAPED] = None
    """A group's score is the sum of this many of its best gates; null is top_k / top_groups, as in Megatron."""
    scores: Annotated[Literal["softmax", "sigmoid"], UNSHAPED] = "softmax"
    """How the router's logits become gates."""
    renormalise: bool | None = None
    """Scale a token's chosen gates to a sum of 1; null does so when top_k is above 1."""
    gate_scale: Annotated[PositiveFloat, UNSHAPED] = 1
    """Multiplies the chosen gates."""
    capacity_factor: PositiveFloat | None = None
    """An expert's room per sequence, relative to an even share; null drops nothing (1.0 in expert choice)."""
    balance_weight: float = Field(0.01, ge=0)
    """Weight of the load-balancing loss of top-k routing."""
    z_weight: float = Field(0, ge=0)
    """Weight of the squared log-sum-exp of the router's logits, which is added to that loss."""
    bias_rate: float | None = Field(None, ge=0)
    """Balance by a bias on the choice of experts, which each step moves by this much; null has no bias."""
    shared_size: PositiveInt | None = None
    """Inner width of a shared expert, an MLP that every token passes."""
    shared_gate: bool = False
    """Multiply the shared expert's output by a learned sigmoid gate."""
    residual_network: bool = False
    """Blend the experts' output with a six-block residual network of it, by the top gate probability."""

    @property
    def is_causal(self) -> bool:
        """Returns whether a token's experts are independent of the tokens after it."""
        return self.router == "topk" and self.capacity_factor is None

    @property
    def renormalises(self) -> bool:
        """Returns whether the chosen experts' gates are scaled to sum to 1, by default if `top_k` exceeds 1."""
        return self.top_k > 1 if self.renormalise is None else self.renormalise

    @property
    def scoring_experts(self) -> int:
        """Returns how many of a group's best experts make up the group's score."""
        return self.group_score_experts or max(1, self.top_k // self.top_groups)

    @property
    def visits(self) -> float:
        """Returns how many routed experts a token passes, on average."""
        return self.top_k if self.router == "topk" else self.capacity_factor or 1

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        """Refuses groups that do not divide the experts, or that leave fewer than `top_k` to choose from."""
        if self.groups == 1:
            self._refuse_changes("top_groups", "group_score_experts", reason="with one group")
            return self
        size, rest = divmod(self.num_experts, self.groups)
        if rest:
            raise ValueError(f"groups ({self.groups}) does not divide num_experts ({self.num_experts})")
        if self.top_groups > self.groups:
            raise ValueError(f"top_groups ({self.top_groups}) exceeds groups ({self.groups}); lower it")
        if self.top_k > self.top_groups * size:
            raise ValueError(
                f"top_k ({self.top_k}) exceeds the {self.top_groups * size} experts in top_groups "
                f"({self.top_groups}) groups; raise top_groups"
            )
        if self.scoring_experts > size:
            raise ValueError(f"group_score_experts ({self.scoring_experts}) exceeds a group's {size} experts")
        return self

    @model_validator(mode="after")
    def _check_router(self) -> Self:
        """Refuses routing settings that would have no effect, and a `top_k` above the number of experts."""
        if self.router == "expert_choice":
            unused = (
                "top_k",
                "balance_weight",
                "z_weight",
                "bias_rate",
                "renormalise",
                "gate_scale",
                "groups",
            )
            self._refuse_changes(*unused, reason="with the expert_choice router")
        if self.layers:
            self._refuse_changes("every", reason="beside a list of layers")
        if not self.shared_size:
            self._refuse_changes("shared_gate", reason="without shared_size")
        if self.top_k > self.num_experts:
            raise ValueError(f"top_k ({self.top_k}) exceeds num_experts ({self.num_experts}); lower it")
        return self


class DenseLayer(NamedTuple):
    """A linear layer and its activation, which follow an embedding model's pooling."""

    width: PositiveInt
    activation: Literal["tanh", "relu", "gelu", "silu"] | None = None
    bias: bool = True


class EmbeddingConfig(Frozen):
    """How an embedding model reads a text, and what it makes of the text's pooled state."""

    dense: tuple[DenseLayer, ...] = ()
    """The layers after the pooling, each as [width, activation, bias]."""
    normalize: bool = True
    """Scale each vector to a length of 1."""
    width: PositiveInt | None = None
    """Keep only this many of a vector's first numbers, after any scaling; null keeps all."""
    similarity: Literal["cosine", "dot"] = "cosine"
    """How two vectors are compared."""
    max_length: PositiveInt | None = None
    """The most tokens of a text with its prompt; null is the model's limit."""
    lower_case: bool = False
    """Put texts into lower case before they are tokenized."""
    prompts: tuple[tuple[str, str], ...] = ()
    """The texts that may go before an input, each as [name, text]."""
    default_prompt: str | None = None
    """The name of the prompt to use where none is asked for."""

    def prompt_for(self, role: Literal["query", "document"]) -> str:
        """Returns the prompt of queries or of documents, which may be empty."""
        prompts = dict(self.prompts)
        names = ["query"] if role == "query" else ["document", "passage", "corpus"]
        return next(filter(None, map(prompts.get, names)), "")

    @model_validator(mode="after")
    def _check_default_prompt(self) -> Self:
        if self.default_prompt is not None and self.default_prompt not in dict(self.prompts):
            raise ValueError(f"the default prompt, {self.default_prompt!r}, is none of the prompts")
        return self


class RerankerConfig(Frozen):
    """How a cross-encoder reads a query with a document, and reports their score."""

    sigmoid: bool = True
    """The score is the sigmoid of the head's number, and not that number itself."""
    max_length: PositiveInt | None = None
    """The most tokens of a query and a document together; null is the model's limit."""


class HeadConfig(Frozen):
    """What a fine-tuned model has in place of its pretraining heads."""

    kind: Literal["classification", "regression", "tagging", "spans", "embedding"]
    """A class or a number for each text, a tag for each word, an answer's first and last token, or a vector."""
    labels: tuple[str, ...] = ()
    """The names of the classes or the tags."""
    pooler: Literal["tanh"] | Activation | None = None
    """The activation of a dense layer before the output; null has no such layer."""
    norm: bool = False
    """A norm after that layer, as in ModernBERT."""
    dropout: Probability = 0.0
    """Dropout before the output."""
    multi_label: bool = False
    """classification: a text has any number of the labels, each with its own sigmoid, and not one by a softmax."""
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """multi_label: the probability above which a label is predicted. Training chooses it."""
    pooling: Literal["first", "last", "mean", "max"] | None = None
    """Which token's state stands for a text, or how all are pooled; null is an encoder's first, and a GPT's last."""
    embedding: EmbeddingConfig | None = None
    reranker: RerankerConfig | None = None

    @property
    def pools_all_tokens(self) -> bool:
        """Returns whether a text's state is made from those of all its tokens."""
        return self.pooling in ("mean", "max")

    @property
    def outputs(self) -> int:
        return len(self.labels) or (2 if self.kind == "spans" else 1)

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        """Refuses settings that this kind of head does not use, and a classifier with fewer than two labels."""
        if (self.kind == "embedding") != (self.embedding is not None):
            raise ValueError("a head has an embedding section if its kind is embedding, and only then")
        if self.embedding:
            self._refuse_changes("pooler", "dropout", reason="in an embedding head")
        if not self.pooler:
            self._refuse_changes("norm", reason="without a pooler")
        if self.kind != "regression":
            self._refuse_changes("reranker", reason=f"in a {self.kind} head")
        if self.kind in ("tagging", "spans"):
            self._refuse_changes("pooling", reason=f"in a {self.kind} head")
        if self.kind in ("regression", "spans", "embedding"):
            self._refuse_changes("labels", reason=f"in a {self.kind} head")
        elif len(self.labels) < 2:
            raise ValueError(f"a {self.kind} head needs two labels or more")
        if self.kind != "classification":
            self._refuse_changes("multi_label", reason=f"in a {self.kind} head")
        if not self.multi_label:
            self._refuse_changes("threshold", reason="without multi_label")
        return self
