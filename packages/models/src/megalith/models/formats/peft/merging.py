"""Merges one of peft's adapters into its base, so that the result computes what peft does."""

import re
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...architectures.common.base import Settings
from ...architectures.common.heads import _HEADS, has_task_head
from ...architectures.common.names import translate
from ...tensors.accounting import derived
from ...tensors.adapters import updated
from ...tensors.lazy import LazyTensor, Tensors
from ...tensors.renaming import with_mean_rows
from ..hf import _reader, config_from_hf
from . import PREFIX, TASKS

if TYPE_CHECKING:
    from torch import Tensor

_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?A(\.weight)?")
_TOKEN_ROWS = re.compile(r"(.*?)(\.token_adapter)?\.trainable_tokens_delta")
_WRAPPED_ORIGINAL = re.compile(r"\.(original_module|(token_adapter\.)?base_layer)\.")
_REPLACED_BY_A_HEAD = (*_HEADS, "lm_head.", "embed_out.")
_OTHER_METHODS = (
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
)
# The other ways to start an adapter take its start out of the base's weights.
_HARMLESS_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


def with_adapter(
    settings: Settings, stored: Tensors, adapter: Settings, tensors: Tensors, head: Settings
) -> tuple[dict[str, Any], Tensors]:
    """Returns the settings and tensors of a transformers model with the adapter merged in, or raises ValueError.

    `head` is the content of the adapter's HEAD_FILE, if it has one.
    """
    if (kind := adapter.get("peft_type", "LORA")) not in ("LORA", "TRAINABLE_TOKENS"):
        raise ValueError(f"models with peft_type = {kind!r} are not supported")
    if method := next((key for key in _OTHER_METHODS if adapter.get(key)), None):
        raise ValueError(f"adapters with {method} are not supported; merge it with peft's merge_and_unload")
    if (start := adapter.get("init_lora_weights")) not in _HARMLESS_STARTS:
        raise ValueError(f"its init_lora_weights is {start}, which changes the base; merge the two with peft")
    given = {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}
    factors = {name: given.pop(name) for name in list(given) if ".lora_" in name}
    token_rows = {
        found[1]: given.pop(found[0]) for found in filter(None, map(_TOKEN_ROWS.fullmatch, [*given]))
    }
    if not (factors or token_rows):
        raise ValueError("it has no LoRA weights, and no trained tokens")

    model, settings = _Model(settings, stored, new_head=has_task_head(given)), dict(settings)
    if has_task_head(given):
        task = dict(TASKS.values()).get(str(adapter.get("task_type")), "")
        settings |= {"architectures": [model.reader.name + task]} if task else {}
        settings |= {key: value for key, value in head.items() if key != "format_version"}
    _load_whole_tensors(model, adapter, given)
    indices = {module: _token_indices(adapter, module) for module in token_rows}
    settings["vocab_size"] = model.grow(max((max(one) + 1 for one in indices.values()), default=0))
    _replace_token_rows(model, token_rows, indices)
    _add_updates(model, adapter, factors)
    return settings, model.tensors


class _Model:
    """Holds the base as transformers does in memory, where tied modules each have a name for the same tensor."""

    def __init__(self, settings: Settings, stored: Tensors, *, new_head: bool) -> None:
        self.reader = reader = _reader(settings)
        config = config_from_hf(settings, stored)
        self._names = reader.all_names(config)
        self.tensors = {
            name: tensor
            for name, tensor in stored.items()
            if not (new_head and name.startswith(_REPLACED_BY_A_HEAD))
        }
        self._places = {self._own_name(name): name for name in self.tensors}
        self.embedding, self.output = (self._ours(name) for name in ("embedding.weight", reader.tied_head))
        has_output = dict(config).get("token_head_layers") != 0 and not dict(config).get("head")
        is_tied = config.tie_embeddings and has_output and not new_head
        self._inputs = [self.embedding, *reader.embedding_copies]
        second_bias = getattr(reader, "second_bias", None)
        self._biases = [self._ours("token_head.vocabulary.bias"), *([second_bias] if second_bias else [])]
        self._tied = [
            [*self._inputs, *[self.output] * is_tied],
            self._biases,
        ]
        for group in self._tied:
            if known := [self.tensors[name] for name in group if name in self.tensors]:
                self.tensors |= {name: known[0] for name in group if name not in self.tensors}

    def place(self, name: str) -> str:
        """Returns the base's name for a tensor. Either side may lack the prefix, or have an older spelling."""
        return self._places.setdefault(self._own_name(name), name) if name not in self.tensors else name

    def tied_to(self, name: str) -> list[str]:
        """Returns every name that this tensor has."""
        return next((group for group in self._tied if name in group), [name])

    def replace(self, name: str, tensor: LazyTensor) -> None:
        """Sets a tensor, and counts the one that it replaces as used."""
        self.tensors[name] = derived(tensor, self.tensors[name]) if name in self.tensors else tensor

    def grow(self, least: int) -> int:
        """Gives all tensors with a row for each token as many as the longest has, and returns that number."""
        names = [name for name in (*self._inputs, self.output, *self._biases) if name in self.tensors]
        rows = max(least, *(self.tensors[name].shape[0] for name in names))
        self.tensors |= {name: with_mean_rows(self.tensors[name], rows) for name in names}
        return rows

    def _ours(self, name: str) -> str:
        return self.place(translate(name, self._names))

    def _own_name(self, name: str) -> str:
        """Returns the name in the one spelling by which the base's and the adapter's names are compared."""
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
        return self.reader.plain_name(re.sub(r"^embed_out\.", "lm_head.", name))


def _load_whole_tensors(model: _Model, adapter: Settings, given: Tensors) -> None:
    """Loads the tensors that the adapter has in full.

    A module in `modules_to_save` is a copy, which is tied to nothing; any other tensor is loaded under all its tied
    names.
    """
    endings = (*(adapter.get("modules_to_save") or ()), *(adapter.get("modules_to_tie") or ()))
    copies: Tensors = {}
    for name, tensor in given.items():
        plain = _WRAPPED_ORIGINAL.sub(".", name).replace(".modules_to_save.", ".")
        parts = plain.split(".")
        is_saved = any(".".join(parts[:length]).endswith(endings) for length in range(1, len(parts)))
        if is_saved and not _WRAPPED_ORIGINAL.search(name):
            copies[model.place(plain)] = derived(tensor, copies.get(model.place(plain), tensor))
        else:
            for tied in model.tied_to(model.place(plain)):
                model.replace(tied, tensor)
    for name, tensor in copies.items():
        model.replace(name, tensor)
    if adapter.get("ensure_weight_tying") and model.embedding in copies:
        for tied in model.tied_to(model.embedding):
            model.replace(tied, copies[model.embedding])


def _token_indices(adapter: Settings, module: str) -> Sequence[int]:
    """Returns the ids of the tokens whose rows of that module were trained."""
    indices = adapter.get("trainable_token_indices") or adapter.get("token_indices")
    if isinstance(indices, dict):
        indices = next((own for ending, own in indices.items() if module.endswith(ending)), None)
    if not indices:
        raise ValueError(f"it has trained rows of {module}, but its trainable_token_indices do not say which")
    return indices


def _replace_token_rows(model: _Model, token_rows: Tensors, indices: dict[str, Sequence[int]]) -> None:
    """Writes the trained rows in. The embedding's reach the modules tied to it, unless those have their own."""
    names = {module: model.place(f"{module}.weight") for module in token_rows}
    for module, rows in token_rows.items():
        name = names[module]
        followers = set(model.tied_to(name)) - set(names.values()) if name == model.embedding else ()
        for target in (name, *followers):
            weight = model.tensors.get(target)
            if weight is None or rows.shape != (len(indices[module]), *weight.shape[1:]):
                raise _misfit(module)
            model.tensors[target] = derived(weight.then(partial(_with_rows, indices[module], rows)), rows)


def _add_updates(model: _Model, adapter: Settings, factors: Tensors) -> None:
    """Adds each low-rank update to its matrix. An update to one of two tied matrices leaves the other as it is."""
    left = set(factors)
    for found in filter(None, map(_FACTOR.fullmatch, factors)):
        module, second = found[1], f"{found[1]}.lora_{found[2] or ''}B{found[3] or ''}"
        a, b, key = factors[found[0]], factors[second], model.place(f"{module}.weight")
        is_turned = bool(found[2]) or (model.reader.conv1d and ".h." in f".{key}")
        weight = model.tensors.get(key)
        weight = weight.transposed() if weight and is_turned else weight
        if weight is None or weight.shape != (b.shape[0], a.shape[1]):
            raise _misfit(module)
        weight = updated(weight, a, b, _scale(adapter, module, rank=a.shape[0]))
        sizes = [other for other in left if other.startswith(f"{module}.lora_magnitude_vector")]
        if sizes:
            weight = derived(weight.then(partial(_resized_rows, factors[sizes[0]])), factors[sizes[0]])
        model.tensors[key] = weight.transposed() if is_turned else weight
        left -= {found[0], second, *sizes}
    if left:
        raise ValueError(f"it has {min(left)}, which cannot be merged")


def _misfit(module: str) -> ValueError:
    return ValueError(f"its base has no {module} of that shape; name its own as base_model_name_or_path")


def _scale(adapter: Settings, module: str, rank: int) -> float:
    """Returns the factor on a module's update, following `alpha_pattern` and `use_rslora`."""
    patterns = adapter.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, adapter.get("lora_alpha", 8)) / (rank**0.5 if adapter.get("use_rslora") else rank)


def _with_rows(indices: Sequence[int], rows: LazyTensor, weight: "Tensor") -> "Tensor":
    """Returns an fp32 copy of the weight in which `rows` replace those at `indices`."""
    changed = weight.float().clone()
    changed[list(indices)] = rows.read().float()
    return changed


def _resized_rows(sizes: LazyTensor, weight: "Tensor") -> "Tensor":
    """Rescales each row to the length that DoRA has learnt for it."""
    return weight * (sizes.read().float().flatten() / weight.norm(dim=1))[:, None]
