"""Records the model that an adapter was trained on, so that any other base is noticed."""

import hashlib
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ...config import ModelConfig, unshaped_settings
from ...tensors.lazy import LazyTensor, LazyWeights, Tensors
from ..hf import as_transformers, config_from_hf, hf_problem
from ..stored import StoredModel

_FORMAT_VERSION = 1
_PROJECTIONS = 4
_TOLERANCE = 1e-5
"""Relative to a tensor's norm. Taking an update out of a merged matrix again leaves errors near 1e-7."""
_CHUNK_ELEMENTS = 1 << 22
# These are compared too, beside the fields that are marked UNSHAPED.
_SETTINGS = ("family", "num_layers", "decoder_layers", "window", "scale_output", "classifier_pooling")


@dataclass(frozen=True)
class Fingerprint:
    """Describes a model as transformers holds it, so that a conversion of the base still matches."""

    settings: dict[str, Any]
    vocab_size: int | None
    tensors: dict[str, dict[str, Any]]
    """Each tensor's shape, and its sketch. A hash would not do, since a run's export has only rounded sums."""

    @classmethod
    def of(cls, config: ModelConfig, weights: LazyWeights, replaced: Collection[str] = ()) -> "Fingerprint":
        """Returns a model's fingerprint.

        It leaves out the tensors that the adapter replaces, by transformers' names.
        """
        settings, tensors = _as_compared(config, weights)
        kept = {name: tensor for name, tensor in tensors.items() if name not in replaced}
        records = {name: {"shape": list(one.shape), "sketch": _sketch(one)} for name, one in kept.items()}
        return cls(settings, config.vocab_size, records)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Fingerprint":
        """Returns the fingerprint that `to_json` gave, or raises ValueError if its format is newer."""
        if content["format_version"] > _FORMAT_VERSION:
            raise ValueError("its base's fingerprint was written by a newer Megalith; upgrade to read it")
        return cls(dict(content["settings"]), content["vocab_size"], dict(content["tensors"]))

    def to_json(self) -> dict[str, Any]:
        return {"format_version": _FORMAT_VERSION, **asdict(self)}

    def difference(self, model: StoredModel) -> str | None:
        """Says how the model differs from the recorded one, or returns None if it does not. It reads every tensor."""
        if problem := hf_problem(model.config):
            return problem
        unpadded = model.weights(model.config.model_copy(update={"vocab_size": self.vocab_size}))
        settings, tensors = _as_compared(model.config, unpadded)
        for key, value in self.settings.items():
            if settings.get(key) != value:
                return f"its {key} is {settings.get(key)}, not {value}"
        for name, record in self.tensors.items():
            if name not in tensors:
                return f"it has no {name}"
            if list(tensors[name].shape) != record["shape"]:
                return f"its {name} is {list(tensors[name].shape)}, not {record['shape']}"
            # The second term is for a matrix of zeros that had an update.
            allowed = _TOLERANCE * (record["sketch"][0] + 0.01 * math.prod(record["shape"]) ** 0.5)
            pairs = zip(_sketch(tensors[name]), record["sketch"], strict=True)
            if not all(abs(now - then) <= allowed for now, then in pairs):
                return f"its {name} has changed"
        return None


def _as_compared(config: ModelConfig, weights: LazyWeights) -> tuple[dict[str, Any], Tensors]:
    """Returns the settings and tensors of the model after a round trip through transformers' format."""
    settings, tensors = as_transformers(config, weights)
    config = config_from_hf(settings, {})
    values = {key: getattr(config, key, None) for key in _SETTINGS} | unshaped_settings(config)
    scaling = config.rotary_scaling
    values["rotary_scaling"] = scaling and scaling.model_dump(mode="json", exclude_defaults=True)
    if moe := getattr(config, "moe", None):
        values["moe.renormalises"] = moe.renormalises
    return values, tensors


def _sketch(tensor: LazyTensor) -> list[float]:
    """Returns the norm, and a few sums of all entries under fixed random signs. Any change moves these by its norm."""
    import torch

    matrix = tensor.read().reshape(-1, tensor.shape[-1])
    rows, columns = matrix.shape
    bits = bytearray(hashlib.shake_128(b"megalith").digest((rows + columns) * _PROJECTIONS))
    signs = torch.frombuffer(bits, dtype=torch.uint8).view(-1, _PROJECTIONS).double() % 2 * 2 - 1
    left, right = signs[:rows], signs[rows:]
    squares, sums, step = 0.0, signs.new_zeros(_PROJECTIONS), max(1, _CHUNK_ELEMENTS // columns)
    for part, part_signs in zip(matrix.split(step), left.split(step), strict=True):
        part = part.to("cpu", torch.float64)
        squares += float(part.norm()) ** 2
        sums += (part_signs * (part @ right)).sum(0)
    return [squares**0.5, *sums.tolist()]
