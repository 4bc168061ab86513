"""The other libraries' models, in our config's shapes. Each comes with a function from a batch to its loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Loss = Callable[[dict[str, Tensor]], Tensor]


def transformers_peer(config: Any, compiled: bool) -> tuple[nn.Module, Loss]:
    import transformers as hf

    if config.family == "bert":
        kind, settings = hf.BertForPreTraining, hf.BertConfig()
        settings.num_hidden_layers, settings.intermediate_size = config.num_layers, config.ffn_width
        settings.hidden_size, settings.num_attention_heads = config.hidden_size, config.num_heads
        settings.hidden_dropout_prob = config.hidden_dropout
        settings.attention_probs_dropout_prob = config.attention_dropout
    elif config.family == "gpt":
        kind, settings = hf.GPT2LMHeadModel, hf.GPT2Config(activation_function="gelu_pytorch_tanh")
        settings.n_layer, settings.n_embd, settings.n_head = (
            config.num_layers,
            config.hidden_size,
            config.num_heads,
        )
        settings.n_positions, settings.attn_pdrop = config.max_positions, config.attention_dropout
        settings.resid_pdrop = settings.embd_pdrop = config.hidden_dropout
    else:
        kind, settings = hf.T5ForConditionalGeneration, hf.T5Config(dropout_rate=config.hidden_dropout)
        settings.num_layers = settings.num_decoder_layers = config.num_layers
        settings.d_model, settings.d_ff, settings.num_heads = (
            config.hidden_size,
            config.ffn_width,
            config.num_heads,
        )
    # Tensor cores want aligned sizes, and a careful user would pad the vocabulary for them.
    settings.vocab_size = _aligned(config.vocab_size) if torch.cuda.is_available() else config.vocab_size
    settings.use_cache = False
    model = kind._from_config(settings, attn_implementation="sdpa" if kind._supports_sdpa else "eager")
    forward = torch.compile(model) if compiled else model

    def loss(batch: dict[str, Tensor]) -> Tensor:
        tokens, labels = batch["tokens"], batch["labels"].where(batch["labels"] >= 0, -100)
        if config.family == "gpt":
            return forward(input_ids=tokens, labels=tokens).loss
        mask = (torch.arange(tokens.shape[1], device=tokens.device) < batch["lengths"][:, None]).long()
        if config.family == "bert":
            more = {"token_type_ids": batch["token_types"], "next_sentence_label": batch["sentence_labels"]}
        else:
            more = {"decoder_input_ids": batch["decoder_tokens"]}
        return forward(input_ids=tokens, attention_mask=mask, labels=labels, **more).loss

    return model, loss


def megatron_core_peer(config: Any) -> tuple[nn.Module, Loss]:
    """Its GPT on one GPU, with SDPA in the place of the attention that Transformer Engine would supply."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    model_parallel_cuda_manual_seed(0)
    settings = TransformerConfig(
        num_layers=config.num_layers,
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_heads,
        hidden_dropout=config.hidden_dropout,
        attention_dropout=config.attention_dropout,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        cross_entropy_loss_fusion=True,
    )
    spec = get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = _FusedAttention
    model = GPTModel(
        settings,
        spec,
        _aligned(config.vocab_size),
        config.max_positions,
        share_embeddings_and_output_weights=True,
    )

    def loss(batch: dict[str, Tensor]) -> Tensor:
        positions = torch.arange(batch["tokens"].shape[1], device="cuda").expand_as(batch["tokens"])
        return model(batch["tokens"], positions, None, labels=batch["labels"]).mean()

    return model, loss


class _FusedAttention(nn.Module):
    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        self.rate = config.attention_dropout

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """[length, batch, heads, head size] to [length, batch, hidden]."""
        parts = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        mixed = nn.functional.scaled_dot_product_attention(*parts, dropout_p=self.rate, is_causal=True)
        return mixed.permute(2, 0, 1, 3).flatten(2)


def _aligned(size: int) -> int:
    return -(-size // 128) * 128
