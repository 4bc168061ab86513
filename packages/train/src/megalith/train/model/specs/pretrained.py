"""A stored model with its own weights, for a task to use as a frozen model."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from megalith.models import LazyWeights, ModelConfig, Readout
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.spec import Prepared
from megalith.train.model.specs.transformer import TransformerSpec


class PretrainedSpec(TransformerSpec):
    """Opens anything that `init_from` takes, as the spec of a `FrozenModel`.

    Its outputs are `readout(states, {})` of its `FinalStates`. `ignores` names the entries of a batch that are not for
    it. A subclass may give another `config`, and then changes `weights` to match.
    """

    def __init__(
        self,
        source: str | Path | OpenedModel,
        readout: Readout,
        *,
        ignores: Collection[str] = (),
        config: ModelConfig | None = None,
    ) -> None:
        # This pickles as a name, so each rank opens the files for itself.
        self.opened = source if isinstance(source, OpenedModel) else OpenedModel(source)
        self._readout, self._ignores = readout, ignores
        super().__init__(config or without_unused_heads(self.opened.config))

    @property
    def name(self) -> str:
        """Returns the model's source, for messages."""
        return str(self.opened.name)

    def build(self) -> nn.Module:
        """Returns the model on the meta device, ending in the readout."""
        model: Any = super().build()
        model.readout = self._readout
        return model

    def weights(self, source: Pretrained) -> LazyWeights:
        """Returns the stored weights. Each is read when it is asked for."""
        return source.weights()

    def initial_weights(self, seed: int) -> Mapping[str, Tensor]:
        """Returns the stored weights, whatever the seed is."""
        return self.weights(self.opened.source)

    def prepare(self, batch: Mapping[str, Any]) -> Prepared:
        """Returns the model's inputs. Token types that it lacks become its last one."""
        own = {name: values for name, values in batch.items() if name not in self._ignores}
        if "token_types" in own and (types := getattr(self.config, "token_types", 0)):
            own["token_types"] = own["token_types"].clip(max=types - 1)
        return super().prepare(own)


def without_unused_heads(config: ModelConfig) -> ModelConfig:
    """Returns the config without BERT's sentence head and spare pooler, which no readout is given."""
    return (
        config.model_copy(update={"sentence_head_layers": 0, "pooler": False})
        if config.family == "bert"
        else config
    )
