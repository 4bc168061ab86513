"""Running a model in stages, each a range of `model.blocks()`.

`model(**inputs, stage=blocks, **received)` runs only those blocks, with the embeddings if they come first and
the heads if they come last. It returns its own loss terms, and the activations that it made for later stages.
"""

from collections.abc import Mapping

from torch import Tensor

from .build import Model
from .config import ModelConfig, T5Config
from .stack import Stack


def stage_parameters(model: Model, stage: range) -> set[str]:
    """The names of the parameters that a stage uses."""
    config, blocks = model.config, model.blocks()
    own = {blocks[number] for number in stage}
    prefixes = ["type_embedding."] if stage.start == 0 else []
    if stage.stop == len(blocks):
        prefixes += ["token_head.", "sentence_head.", *["embedding."] * config.tie_embeddings]
    for name, stack in model.named_children():
        if isinstance(stack, Stack) and not own.isdisjoint(stack.blocks):
            prefixes += [
                f"{name}.blocks.{number}." for number, block in enumerate(stack.blocks) if block in own
            ]
            prefixes.append(f"{name}.relative_bias.")
            if stack.blocks[0] in own:
                prefixes += ["embedding.", f"{name}.position_embedding."]
            if stack.blocks[-1 if config.norm_position == "pre" else 0] in own:
                prefixes.append(f"{name}.norm.")
    return {name for name, _ in model.named_parameters() if name.startswith(tuple(prefixes))}


def stage_inputs(config: ModelConfig, inputs: Mapping[str, Tensor], first_block: int) -> dict[str, int]:
    """The rows of each [rows, hidden] activation that a stage receives, given what `prepare_batch` made."""
    if not isinstance(config, T5Config) or first_block < config.num_layers:
        return {"hidden": len(inputs["tokens"])} if first_block else {}
    memory = {"memory": len(inputs["tokens"])}
    return memory if first_block == config.num_layers else {"hidden": len(inputs["decoder_tokens"]), **memory}
