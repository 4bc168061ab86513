"""What each pipeline stage of our models holds and receives."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from megalith.models import Model, T5Config
from megalith.train.interfaces.spec import Stages


class TransformerStages(Stages):
    """Splits one of our models into pipeline stages, each a range of its blocks."""

    carries = ("hidden", "memory")
    split_by_sequence = ("hidden",)

    def __init__(self, model: Model) -> None:
        self._model, self._blocks = model, model.blocks()
        self._names = {module: name for name, module in model.named_modules()}
        self.encoder_blocks = model.config.num_layers if isinstance(model.config, T5Config) else None

    def holds(self, stage: range) -> set[str]:
        """Returns the names of a stage's weights. Whatever is neither an embedding nor a stack is the last stage's."""
        model, own = self._model, {self._blocks[number] for number in stage}
        types = getattr(model, "type_embedding", None)
        parts: list[Any] = [*own, *[types] * (stage.start == 0)]
        for stack in (stack for stack in model.stacks() if not own.isdisjoint(stack.blocks)):
            parts.append(getattr(stack, "relative_bias", None))
            if stack.blocks[0] in own:
                owner = model.stacks()[0] if getattr(model.config, "share_positions", False) else stack
                parts += [model.embedding, getattr(owner, "position_embedding", None), stack.embedding_norm]
            if stack.blocks[0 if model.config.norm_position == "post" else -1] in own:
                parts.append(stack.norm)
        if is_last := stage.stop == len(self._blocks):
            parts += set(model.children()) - {model.embedding, types, *model.stacks()}
            parts += [model.embedding] * (model.config.tie_embeddings and hasattr(model, "token_head"))
        held = {
            f"{self._names[part]}.{key}" for part in parts if part is not None for key in part.state_dict()
        }
        return held | {name for name, _ in model.named_parameters(recurse=False) if is_last}

    def receives(self, inputs: Mapping[str, Any], stage: range) -> dict[str, tuple[int, int]]:
        """Returns the shape of each tensor that earlier stages send to this one for a micro-batch."""
        width = self._model.config.hidden_size
        source = len(inputs["tokens"]), width
        if self.encoder_blocks is None or stage.start < self.encoder_blocks:
            return {"hidden": source}
        if stage.start == self.encoder_blocks:
            return {"memory": source}
        return {"hidden": (len(inputs["decoder_tokens"]), width), "memory": source}

    def block_result(self, x: Tensor) -> tuple[Tensor, None]:
        """Returns what a block would return if it left its input unchanged."""
        return x, None
