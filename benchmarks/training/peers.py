"""Transformers' models in our configs' shapes, and the plain training step that they are timed with."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from megalith.models import initial_weights
from megalith.models.formats.hf import as_transformers

Batch = dict[str, Tensor]
Loss = Callable[[Batch], Tensor]


def transformers_model(config: Any, classes: int = 0) -> nn.Module:
    """Returns a model with random weights. Megatron's BERT becomes Google's, which has SDPA."""
    import transformers as hf

    if config.positions == "rotary":
        written = as_transformers(config, initial_weights(config))[0]
        kind, settings = getattr(hf, written["architectures"][0]), hf.AutoConfig.for_model(**written)
        settings.pad_token_id = 0
    elif config.family == "bert":
        kind = hf.BertForSequenceClassification if classes else hf.BertForPreTraining
        settings = hf.BertConfig(num_labels=classes or 2)
        settings.num_hidden_layers, settings.intermediate_size = config.num_layers, config.ffn_width
        settings.hidden_size, settings.num_attention_heads = config.hidden_size, config.num_heads
        settings.hidden_dropout_prob = config.hidden_dropout
        settings.attention_probs_dropout_prob = config.attention_dropout
    elif config.family == "gpt":
        kind, settings = hf.GPT2LMHeadModel, hf.GPT2Config(activation_function="gelu_pytorch_tanh")
        settings.n_layer, settings.n_embd = config.num_layers, config.hidden_size
        settings.n_head, settings.n_positions = config.num_heads, config.max_positions
        settings.attn_pdrop = config.attention_dropout
        settings.resid_pdrop = settings.embd_pdrop = config.hidden_dropout
    else:
        kind, settings = hf.T5ForConditionalGeneration, hf.T5Config(dropout_rate=config.hidden_dropout)
        settings.num_layers = settings.num_decoder_layers = config.num_layers
        settings.d_model, settings.d_ff = config.hidden_size, config.ffn_width
        settings.num_heads = config.num_heads
    # Tensor cores want aligned sizes, and a careful user would pad the vocabulary for them.
    settings.vocab_size = (
        -(-config.vocab_size // 128) * 128 if torch.cuda.is_available() else config.vocab_size
    )
    settings.use_cache = False
    return kind._from_config(settings, attn_implementation="sdpa" if kind._supports_sdpa else "eager")


def own_loss(forward: Callable[..., Any], family: str) -> Loss:
    """Returns a function from one of our trainer's batches to the loss that the model computes itself."""

    def loss(batch: Batch) -> Tensor:
        tokens, labels = batch["tokens"], batch["labels"].where(batch["labels"] >= 0, -100)
        if family == "gpt":
            return forward(input_ids=tokens, labels=tokens).loss
        names = {"next_sentence_label": "sentence_labels", "decoder_input_ids": "decoder_tokens"}
        more = {theirs: batch[ours] for theirs, ours in names.items() if ours in batch}
        return forward(input_ids=tokens, labels=labels, **_encoder_inputs(batch), **more).loss

    return loss


def compiled_by_block(model: Any, family: str, lengths_vary: bool) -> Loss:
    """Compiles each block, and the head together with the loss. That starts far sooner than compiling the whole."""
    for blocks in model.base_model.modules():
        if isinstance(blocks, nn.ModuleList) and type(blocks[0]).__name__.endswith(("Block", "Layer")):
            for block in blocks:
                block.compile(dynamic=lengths_vary or None)
    if family == "t5" or not hasattr(model, "lm_head" if family == "gpt" else "cls"):
        return own_loss(model, family)

    @torch.compile(dynamic=lengths_vary or None)
    def head_loss(states: Sequence[Tensor], labels: Sequence[Tensor]) -> Tensor:
        logits = [model.lm_head(*states)] if family == "gpt" else model.cls(*states)
        pairs = zip(logits, labels, strict=True)
        return sum(
            F.cross_entropy(one.flatten(0, -2).float(), ids.flatten(), ignore_index=-1) for one, ids in pairs
        )

    def loss(batch: Batch) -> Tensor:
        if family == "gpt":
            return head_loss(model.base_model(input_ids=batch["tokens"])[:1], [batch["labels"]])
        states = model.base_model(input_ids=batch["tokens"], **_encoder_inputs(batch))[:2]
        return head_loss(states, [batch["labels"], batch["sentence_labels"]])

    return loss


def _encoder_inputs(batch: Batch) -> Batch:
    mask = torch.arange(batch["tokens"].shape[1], device=batch["tokens"].device) < batch["lengths"][:, None]
    return {"attention_mask": mask.long()} | (
        {"token_type_ids": batch["token_types"]} if "token_types" in batch else {}
    )


def training_step(model: nn.Module, loss: Loss, dtype: str) -> Callable[[list[Batch]], Tensor]:
    """Returns a step over some micro-batches, with autocast, clipping and fused AdamW. It gives the gradient's norm."""
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, device = torch.optim.AdamW(trained, lr=1e-4, fused=True), trained[0].device

    def step(micro_batches: list[Batch]) -> Tensor:
        for batch in micro_batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == "bf16"):
                value = loss({key: tensor.to(device, non_blocking=True) for key, tensor in batch.items()})
            (value / len(micro_batches)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return step
