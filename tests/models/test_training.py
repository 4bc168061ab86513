"""What the trainer relies on, for every kind of model."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from megalith.models import build_model, prepare_batch
from megalith.models.ops import padded_attention
from tests.models import tiny
from tests.models.tiny import assert_close, gradients, run, total

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)
DROPOUT = {"hidden_dropout": 0.2, "attention_dropout": 0.2, "ffn_dropout": 0.2}


@every_family
def test_loss_and_gradients_equal_those_of_each_unpadded_row_s_full_logits(family):
    model, batch = tiny.model(family), tiny.batch()
    expected = 0
    for row, length in enumerate(batch["lengths"]):
        tokens, labels = batch["tokens"][row, None, :length], batch["labels"][row]
        if model.config.family == "t5":
            logits = model.logits(tokens, batch["decoder_tokens"][row, None])
        elif model.config.family == "bert":
            logits = model.logits(tokens, token_types=tokens % 2)
        else:
            logits = model.logits(tokens)
        expected += F.cross_entropy(logits[0], labels[: logits.shape[1]], ignore_index=-1, reduction="sum")
    sums = run(model, batch)
    assert_close(sums["token_loss"], expected)
    parameters = [value for name, value in model.named_parameters() if not name.startswith("sentence_head")]
    assert_close(*(torch.autograd.grad(loss, parameters) for loss in (sums["token_loss"], expected)))


@every_family
def test_micro_batches_add_up_to_the_batch(family):
    model, batch = tiny.model(family), tiny.batch((11, 0, 4, 7))
    parts = [{key: values[rows] for key, values in batch.items()} for rows in (slice(2), slice(2, 4))]
    first, second = (run(model, part) for part in parts)
    whole = run(model, batch)
    assert_close(whole, {name: first[name] + second[name] for name in first})
    assert_close(gradients(model, total(whole)), gradients(model, total(first) + total(second)))
    counts, *part_counts = (prepare_batch(model.config, part).counts for part in (batch, *parts))
    assert counts == {
        name: sum(part[name] for part in part_counts) for name in whole if name != "expert_load"
    }


@every_family
def test_a_batch_without_labels_gives_every_parameter_a_zero_gradient(family):
    model, batch = tiny.model(family), tiny.batch((3, 0))
    batch["labels"][:] = -1
    del batch["sentence_labels"]
    assert not any(prepare_batch(model.config, batch).counts.values())
    sums = run(model, batch)
    assert not any(value.any() for value in sums.values())
    assert not any(gradient.any() for gradient in gradients(model, total(sums)).values())


@every_family
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_follows_fp32(family, dtype, autocast):
    # Dropout that drops nothing still takes the path of training.
    model, batch = tiny.model(family, attention_dropout=1e-9), tiny.batch()
    exact = total(run(model, batch))
    expected = gradients(model, exact)["embedding.weight"]
    with torch.autocast("cpu", dtype, enabled=autocast):
        sums = run(model if autocast else model.to(dtype), batch)
    loss = total(sums)
    actual = gradients(model, loss)["embedding.weight"].float()
    assert loss.dtype == torch.float32
    assert_close(loss, exact, 0.03)
    # Rounding can send a token to another expert.
    assert F.cosine_similarity(actual.flatten(), expected.flatten(), 0) > (
        0.9 if "expert_load" in sums else 0.99
    )


@pytest.mark.parametrize("family", ["bert", "gpt", "llama", "google_t5"])
def test_attention_with_dropout_computes_what_the_fused_kernel_does(family, monkeypatch):
    monkeypatch.setattr(padded_attention, "CAUSAL_BAND", 4)
    fused, spelled_out = tiny.model(family), tiny.model(family, attention_dropout=1e-9)
    assert_close(*(gradients(model, total(run(model, tiny.batch()))) for model in (fused, spelled_out)))


@pytest.mark.parametrize("family", ["bert", "capacity", "google_t5"])
def test_reseeding_and_recomputation_repeat_the_dropout(family):
    model, batch = tiny.model(family, **DROPOUT), tiny.batch()

    def after_seed(seed):
        torch.manual_seed(seed)
        return gradients(model, total(run(model, batch)))

    expected = after_seed(1)
    assert not torch.equal(after_seed(2)["embedding.weight"], expected["embedding.weight"])
    for block in model.blocks():
        block.forward = lambda *inputs, forward=block.forward: checkpoint(
            forward, *inputs, use_reentrant=False
        )
    assert_close(after_seed(1), expected, 0)


@pytest.mark.parametrize("family", ["bert", "llama", "capacity", "expert_choice", "google_t5"])
def test_blocks_compile_without_a_graph_break(family):
    torch.compiler.reset()
    model, batch = tiny.model(family, attention_dropout=1e-9), tiny.batch()
    expected = gradients(model, total(run(model, batch)))
    model.blocks()[-1].compile(fullgraph=True, backend="aot_eager")
    assert_close(gradients(model, total(run(model, batch))), expected)


@pytest.mark.parametrize("family", ["bert", "llama", "google_t5"])
def test_no_value_is_read_back_from_the_device(family):
    """Fake tensors have no values, so a step that asked for one would raise."""
    from torch._subclasses import FakeTensorMode

    model = tiny.model(family, **DROPOUT)
    inputs = prepare_batch(model.config, tiny.batch()).inputs
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert gradients(model, total(model(**inputs))).keys() == model.state_dict().keys()


@every_family
def test_the_state_is_the_parameters_each_under_one_name(family):
    model = tiny.model(family)
    assert list(model.state_dict()) == [name for name, _ in model.named_parameters()]
    assert len(model.blocks()) == (4 if model.config.family == "t5" else 2)


def test_initial_weights_depend_only_on_the_seed_and_the_name():
    state = torch.get_rng_state()
    small, deep, other = (
        build_model(tiny.config("gpt", num_layers=layers, scaled_init=False), seed=seed).state_dict()
        for layers, seed in [(1, 5), (3, 5), (1, 6)]
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert_close({name: deep[name] for name in small}, dict(small), 0)
    assert not torch.equal(small["embedding.weight"], other["embedding.weight"])
    assert not torch.equal(deep["decoder.blocks.0.mlp.up.weight"], deep["decoder.blocks.1.mlp.up.weight"])


def test_initial_weights_follow_megatron():
    weights = build_model(tiny.config("t5", hidden_size=128, num_decoder_layers=8)).state_dict()
    deviations = {
        "embedding": 0.3,
        "encoder.blocks.0.attention.qkv": 0.3,
        "encoder.blocks.1.attention.output": 0.3 / 2,
        "decoder.blocks.7.mlp.down": 0.3 / 4,
    }
    for name, deviation in deviations.items():
        assert weights[f"{name}.weight"].std() == pytest.approx(deviation, rel=0.05)
    assert all(not weight.any() for name, weight in weights.items() if name.endswith("bias"))
    assert (weights["decoder.norm.weight"] == 1).all()
