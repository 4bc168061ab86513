"""The base class of the converters between our models and transformers'."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from ...config import HeadConfig, ModelConfig
from ...config.limits import departures, unusual
from ...tensors.accounting import are_equal
from ...tensors.lazy import Tensors
from ...tensors.renaming import Rules, rename
from .heads import TASKS, head_settings
from .names import Names, fuse, regroup_qkv, split, translate, transpose_blocks

Config = TypeVar("Config", bound=ModelConfig)
Settings = Mapping[str, Any]
Keys = Sequence[tuple[str, str | None, object]]
"""A key of config.json, our field (None if the class converts it), and transformers' default."""

# Ours by theirs. Of several spellings, the first is written.
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), "gelu_tanh"
    ),
    "relu": "relu",
    "relu2": "squared_relu",
    "silu": "silu",
    "swish": "silu",
}
# What is written for the fields that may be null.
_FILLED_IN = {"ffn_size": "ffn_width", "num_kv_heads": "kv_heads", "head_size": "head_width"}


class Architecture(ABC, Generic[Config]):
    """Translates one of transformers' architectures to ours and back.

    A subclass states its config keys, its weight names and what it cannot express. Reading and exporting both follow
    from those.
    """

    name: str
    task = "ForCausalLM"  # With `name`, transformers' class.
    model_type: str
    other_model_types: tuple[str, ...] = ()  # Those that are read too, and never written.
    kind: ClassVar[Settings]  # What makes a model one of these at all; `departures` has the other limits.
    form: ClassVar[Settings] = {}  # Further fields that have one value in this architecture.
    keys: Keys
    aliases: ClassVar[Mapping[str, str]] = {}  # Further spellings of keys, which transformers lets win.
    fixed_settings: ClassVar[Settings] = {}  # Written whatever the tokenizer says.
    prefix = ""  # A model that was saved without its head lacks this.
    cleanup: Rules = ()  # For what some checkpoints hold and no export does. Applied after `names`.
    tied_head = "token_head.weight"
    embedding_copies: tuple[str, ...] = ()  # Transformers' further names for the embedding table.
    conv1d = False  # Blocks store matrices as [in, out], and `qkv` as all queries, all keys, all values.
    splits_qkv = True  # Into three projections.
    expresses: tuple[str, ...] = ()  # The RARE fields that it can express, beside those in `keys` and `form`.
    joined_layers: tuple[
        str, ...
    ] = ()  # Our layers of a block that are one matrix there, in the order of its rows.
    heads: tuple[str, ...] = ("classification", "regression")
    poolings: tuple[
        str, ...
    ] = ()  # What a head may read, beside an encoder's first token or a decoder's last.

    @abstractmethod
    def names(self, config: Config) -> Names:
        """Returns pairs of our module path and transformers', apart from a task's head."""

    @abstractmethod
    def departures(self, config: Config) -> list[str]:
        """Returns a phrase for each setting of ours that this architecture cannot express."""

    @abstractmethod
    def to_config(self, settings: Settings, stored: Tensors) -> Config:
        """Returns our config for a config.json. The stored weights tell which heads the model has."""

    def head(self, config: Config, kind: Any, labels: Sequence[str]) -> HeadConfig:
        """Returns the config of a task's head in the form that transformers gives it in this architecture."""
        return HeadConfig(kind=kind, labels=tuple(labels))

    def head_names(self, head: HeadConfig) -> Names:
        """Returns pairs of our module path and transformers' for a task's head."""
        return [("head.output", "score")]

    def flat_settings(self, settings: Settings) -> Settings:
        """Returns the settings of config.json with each one at the top level, under the key that `keys` has."""
        return {
            **settings,
            **{key: settings[alias] for alias, key in self.aliases.items() if alias in settings},
        }

    def plain_name(self, name: str) -> str:
        """Returns a stored tensor's name without the prefix that depends on the class it was saved from."""
        return name.removeprefix(self.prefix)

    def adapter_prefix(self, base: Settings) -> str:
        """Returns what replaces `prefix` in the model that transformers builds from a base with these settings."""
        return self.prefix

    def all_departures(self, config: Config) -> list[str]:
        """Returns every reason why the model cannot be written in this architecture; none if it can."""
        mapped = [*self.form, *(field for _, field, _ in self.keys if field)]
        found = (
            departures(config, **self.kind)
            + self.departures(config)
            + unusual(config, "head", *mapped, *self.expresses)
        )
        if (head := getattr(config, "head", None)) and head.kind not in self.heads:
            found.append(f"it has a {head.kind} head")
        elif head:
            own, usual = self.head(config, head.kind, head.labels), "first" if config.has_encoder else "last"
            poolings = (None, usual, *self.poolings)
            found += [
                f"head.{text}"
                for text in departures(head, pooler=own.pooler, norm=own.norm, pooling=poolings)
            ]
        return list(dict.fromkeys(found))

    def all_names(self, config: Config) -> Names:
        """Returns the pairs of module paths of the model and of any task's head."""
        head = getattr(config, "head", None)
        return [*(self.head_names(head) if head else ()), *self.names(config)]

    def fields(self, settings: Settings, **converted: object) -> dict[str, Any]:
        """Returns our config's fields: those that `keys` and `kind` give, and the converted ones."""
        fields = dict(self.kind)
        for key, field, default in self.keys:
            if field:
                value = settings.get(key, default)
                fields[field] = our_activation(value) if field == "activation" else value
        return fields | converted

    def class_name(self, config: Config) -> str:
        """Returns the name of the class that transformers loads the model as."""
        head = getattr(config, "head", None)
        return self.name + (TASKS[head.kind] if head else self.task)

    def to_settings(self, config: Config) -> dict[str, Any]:
        """Returns the content of config.json, apart from the special tokens."""
        settings: dict[str, Any] = {"model_type": self.model_type, "architectures": [self.class_name(config)]}
        for key, field, _ in self.keys:
            value = getattr(config, _FILLED_IN.get(field, field)) if field else None
            settings[key] = their_activation(config.activation) if field == "activation" else value
        head = getattr(config, "head", None)
        return settings | (head_settings(head) if head else {})

    def read(self, config: Config, stored: Tensors) -> Tensors:
        """Returns transformers' tensors under our names and in our layout."""
        names = [(theirs.removeprefix(self.prefix), ours) for ours, theirs in self.all_names(config)]
        tensors = {translate(self.plain_name(name), names): stored[name] for name in stored}
        tensors = rename(tensors, self.cleanup)
        if self.conv1d:
            tensors = regroup_qkv(transpose_blocks(tensors), 3, config.num_heads)
        fuse(tensors, config.kv_heads)
        if config.tie_embeddings and self.tied_head in tensors:  # It may be under either name, or both.
            tensors.setdefault("embedding.weight", tensors.pop(self.tied_head))
        return tensors

    def has_own_head(self, config: Config, stored: Tensors) -> bool:
        """Returns whether the stored output matrix differs from the embedding that it is said to be tied to.

        Transformers keeps such a matrix, so we do too.
        """
        tensors = self.read(config.model_copy(update={"tie_embeddings": False}), stored)  # type: ignore[arg-type]
        head, embedding = tensors.get(self.tied_head), tensors.get("embedding.weight")
        return head is not None and embedding is not None and not are_equal(head, embedding)

    def export(self, config: Config, tensors: Tensors) -> Tensors:
        """Returns our tensors under transformers' names and in its layout."""
        if self.conv1d:
            tensors = transpose_blocks(regroup_qkv(tensors, config.num_heads, 3))
        elif self.splits_qkv:
            tensors = dict(part for name in tensors for part in split(config, name, tensors[name]))
        self.adapt(config, tensors := dict(tensors))
        names = self.all_names(config)
        return {translate(name, names): tensor for name, tensor in tensors.items()}

    def adapt(self, config: Config, tensors: Tensors) -> None:
        """Changes the tensors of an export in place, before they are renamed, to suit transformers' modules."""


def our_activation(name: str) -> str:
    """Returns our name for one of transformers' activations, or raises ValueError."""
    if name not in _ACTIVATIONS:
        raise ValueError(f"its activation is {name!r}; {', '.join(_ACTIVATIONS)} are supported")
    return _ACTIVATIONS[name]


def their_activation(name: str) -> str:
    """Returns transformers' name for one of our activations."""
    return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == name)


def common_keys(sizes: Sequence[int], *, positions: int, activation: str, tied: bool) -> Keys:
    """Returns the keys that most architectures share.

    `sizes` are the default layers, hidden size, heads, MLP width and vocabulary.
    """
    layers, hidden, heads, inner, vocabulary = sizes
    return [
        ("num_hidden_layers", "num_layers", layers),
        ("hidden_size", "hidden_size", hidden),
        ("num_attention_heads", "num_heads", heads),
        ("intermediate_size", "ffn_size", inner),
        ("vocab_size", "vocab_size", vocabulary),
        ("max_position_embeddings", "max_positions", positions),
        ("hidden_act", "activation", activation),
        ("tie_word_embeddings", "tie_embeddings", tied),
        ("initializer_range", "init_std", 0.02),
    ]


def classic_departures(config: ModelConfig, positions: str = "learned") -> list[str]:
    """Returns how the model differs from the original transformer: LayerNorm, biases, no gate, plain heads."""
    found = departures(config, positions=positions, norm="layernorm", gated=False, bias=True)
    heads = config.num_heads
    return found + departures(config, kv_heads=heads, head_width=config.hidden_size / heads)
