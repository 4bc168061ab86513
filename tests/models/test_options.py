"""Options that no architecture of transformers is compared for, against their formulas."""

import pytest
import torch
from torch.nn import functional as F
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from megalith.models import MoeConfig
from tests.models import tiny
from tests.models.tiny import assert_close, gradients, run


def test_alibi_adds_what_bloom_adds():
    model, tokens = (
        tiny.model("gpt", positions="alibi", hidden_size=24, num_heads=6),
        tiny.batch()["tokens"][:1],
    )
    masks, causal = [], torch.full((13, 13), -torch.inf).triu(1)
    model.blocks()[0].attention.dot_product.register_forward_pre_hook(
        lambda _, args: masks.append(args[3].bias)
    )
    model.logits(tokens)
    theirs = build_alibi_tensor(torch.ones(1, 13), 6, torch.float32) + causal
    assert_close(masks[0][0].softmax(-1), theirs.softmax(-1))


@pytest.mark.parametrize("cap", [None, 2.0])
def test_z_loss_and_softcap(cap):
    model, batch = tiny.model("gpt", z_loss=0.1, logit_softcap=cap), tiny.batch((11,))
    plain = tiny.model("gpt")
    logits, labels = plain.logits(batch["tokens"][:, :11])[0], batch["labels"][0, :11]
    logits = cap * torch.tanh(logits / cap) if cap else logits
    loss = F.cross_entropy(logits, labels, ignore_index=-1, reduction="sum")
    sums = run(model, batch)
    assert_close(sums["token_loss"], loss)
    penalty = 0.1 * logits[labels >= 0].logsumexp(-1).square().sum()
    assert_close(gradients(model, tiny.total(sums)), gradients(plain, loss + penalty))


def test_the_bias_moves_against_the_load_and_counts_no_padding():
    model = tiny.model("gpt", moe=MoeConfig(num_experts=4, scores="sigmoid", bias_rate=0.5, balance_weight=0))
    load = run(model, tiny.batch())["expert_load"]
    assert load.sum() == 11 + 4 + 7
    model.balance_experts(load)
    assert_close(model.blocks()[1].mlp.router.choice_bias, 0.5 * (load.float().mean() - load[0]).sign())
    assert run(model, tiny.batch())["expert_load"].max() != load.max()
