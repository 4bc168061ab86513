"""Tiny models and batches."""

import torch

from megalith.models import BertConfig, GptConfig, MoeConfig, T5Config, build_model, prepare_batch

VOCABULARY = 29
LLAMA = {"positions": "rotary", "norm": "rmsnorm", "activation": "silu", "gated": True, "bias": False}
FAMILIES = {
    "bert": (BertConfig, {}),
    "post_norm_bert": (BertConfig, {"norm_position": "post", "token_head_layers": 2}),
    "gpt": (GptConfig, {}),
    "llama": (GptConfig, {**LLAMA, "num_kv_heads": 2, "tie_embeddings": False}),
    "top_k": (GptConfig, {"moe": MoeConfig(num_experts=4)}),
    "capacity": (GptConfig, {"moe": MoeConfig(num_experts=4, top_k=2, capacity_factor=0.8, every=1)}),
    "expert_choice": (
        GptConfig,
        {"moe": MoeConfig(num_experts=4, router="expert_choice", residual_network=True)},
    ),
    "t5": (T5Config, {"decoder_start_id": 0}),
    "google_t5": (
        T5Config,
        {"positions": "relative", "norm": "rmsnorm", "bias": False, "decoder_start_id": 0},
    ),
}


def config(family, **changes):
    kind, settings = FAMILIES[family]
    sizes = {"num_layers": 2, "hidden_size": 16, "num_heads": 4, "vocab_size": VOCABULARY, "init_std": 0.3}
    return kind(**sizes | {"hidden_dropout": 0, "attention_dropout": 0} | settings | changes)


def shaken(model):
    """Moves every weight off its initial value, since zeros and ones hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def model(family, **changes):
    return shaken(build_model(config(family, **changes)))


def batch(lengths=(11, 4, 7)):
    """Has the keys of every family. Its padding is random, and wider than it need be."""
    generator = torch.Generator().manual_seed(1)
    lengths = torch.tensor(lengths)
    shape = len(lengths), int(lengths.max()) + 2
    tokens, decoder_tokens, labels = torch.randint(VOCABULARY, (3, *shape), generator=generator)
    predicted = (torch.rand(shape, generator=generator) < 0.6) & (torch.arange(shape[1]) < lengths[:, None])
    return {
        "tokens": tokens,
        "decoder_tokens": decoder_tokens,
        "labels": labels.where(predicted, -1),
        "lengths": lengths,
        "token_types": tokens % 2,
        "sentence_labels": torch.arange(len(lengths)) % 3 - 1,
    }


def run(model, batch):
    return model(**prepare_batch(model.config, batch).inputs)


def total(sums):
    return sum(value for name, value in sums.items() if name.endswith("_loss"))


def gradients(model, loss):
    """Raises if a parameter takes no part in the loss."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
