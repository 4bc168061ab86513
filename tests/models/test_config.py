import subprocess
import sys

import pytest
import torch

from megalith.models import ModelError, MoeConfig, build_model, prepare_batch, save_model
from tests.models import tiny


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt", {"num_heads": 5}, "not a multiple of num_heads.*head_size"),
        ("gpt", {"num_kv_heads": 3}, "num_kv_heads"),
        ("gpt", {"rotary_base": 5}, "rotary_base has no effect with learned"),
        ("gpt", {"relative_buckets": 8}, "relative_buckets has no effect"),
        ("gpt", {"positions": "relative"}, "T5 only"),
        ("gpt", {"init_std": float("inf")}, "init_std"),
        ("llama", {"rotary_fraction": 0.75}, "rotary_fraction x head_size is 3"),
        ("google_t5", {"relative_max_distance": 16}, "relative_max_distance"),
        ("google_t5", {"max_positions": 8}, "max_positions has no effect"),
        ("t5", {"decoder_start_id": 29}, "decoder_start_id"),
        ("llama", {"window_pattern": "LG"}, "window_pattern has no effect without a window"),
        ("gpt", {"window": 3, "local_rotary": {}}, "local_rotary has no effect with learned"),
        ("gpt", {"latent": {}}, "latent attention needs rotary"),
        ("llama", {"latent": {}}, "num_kv_heads has no effect with latent"),
        ("llama", {"norm_bias": False}, "norm_bias has no effect"),
        ("post_norm_bert", {"output_norms": True}, "output_norms has no effect"),
        ("top_k", {"num_layers": 1}, "moe.every"),
        ("top_k", {"ffn_size": 12}, "multiples of 8"),
    ],
)
def test_impossible_settings_are_named(family, changes, message):
    with pytest.raises(ValueError, match=message):
        tiny.config(family, **changes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_k": 3}, "exceeds num_experts"),
        ({"groups": 3}, "does not divide num_experts"),
        ({"groups": 2, "top_k": 2}, "raise top_groups"),
        ({"top_groups": 2}, "top_groups has no effect"),
        ({"router": "expert_choice", "top_k": 2}, "top_k has no effect"),
        ({"router": "expert_choice", "balance_weight": 0.1}, "balance_weight has no effect"),
    ],
)
def test_impossible_routers_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        MoeConfig(num_experts=2, **settings)


SHARED_CHANGES = {
    "num_layers": 1,
    "hidden_size": 24,
    "num_heads": 2,
    "num_kv_heads": 1,
    "head_size": 6,
    "ffn_size": 8,
    "vocab_size": 40,
    "positions": "rotary",
    "norm": "rmsnorm",
    "norm_position": "post",
    "norm_epsilon": 0.1,
    "activation": "squared_relu",
    "gated": True,
    "bias": False,
    "scale_attention": False,
    "tie_embeddings": False,
    "hidden_dropout": 0.5,
    "attention_dropout": 0.5,
    "ffn_dropout": 0.5,
    "init_std": 0.1,
    "scaled_init": False,
    "embedding_norm": True,
    "norm_weights": False,
    "qk_norm": True,
    "embedding_dropout": 0.5,
    "zero_init": True,
    "embedding_init_std": 1,
    "logit_softcap": 1,
    "z_loss": 0.1,
}
CHANGES = {
    "bert": SHARED_CHANGES | {"token_types": 0, "sentence_head_layers": 3, "token_head_layers": 2},
    "gpt": SHARED_CHANGES
    | {"positions": "alibi", "norm_position": "stream", "branches": "parallel_one_norm", "window": 3},
    "t5": SHARED_CHANGES
    | {
        "num_decoder_layers": 1,
        "output_bias": False,
        "scale_output": True,
        "final_dropout": True,
        "share_positions": True,
    },
    "llama": {"rotary_base": 10, "rotary_fraction": 0.5, "rotary_interpolation": 2, "qkv_bias": True},
    "google_t5": {"relative_buckets": 8, "relative_max_distance": 17, "scale_by_layer": True},
}


@pytest.mark.parametrize("family", CHANGES)
def test_each_setting_changes_the_loss(family):
    def loss(**changes):
        model = build_model(tiny.config(family, **{"hidden_dropout": 0.1} | changes))
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter, generator=torch.Generator().manual_seed(0))
        torch.manual_seed(0)
        loss = tiny.total(tiny.run(model, tiny.batch((20, 4))))
        assert all(gradient.isfinite().all() for gradient in tiny.gradients(model, loss).values())
        return loss.item()

    usual = loss()
    assert loss() == usual
    assert [field for field, value in CHANGES[family].items() if loss(**{field: value}) == usual] == []


def test_a_model_needs_its_vocabulary_size():
    with pytest.raises(ModelError, match="vocab_size is not set"):
        build_model(tiny.config("gpt", vocab_size=None))


@pytest.mark.parametrize(
    ("family", "key", "change", "message"),
    [
        ("bert", "tokens", lambda x: x * 0 + 29, "token ids include 29.*0 to 28"),
        ("bert", "sentence_labels", lambda x: x + 0.5, "'sentence_labels' has fractions"),
        ("bert", "token_types", lambda x: x + 1, "token_types include 2"),
        ("bert", "sentence_labels", lambda x: x + 1, "sentence_labels include 2"),
        ("bert", "labels", lambda x: x.abs(), "labels on its padding"),
        ("gpt", "lengths", lambda x: x + 3, "lengths include 14"),
        ("gpt", "lengths", lambda x: x + 2, "13 tokens.*max_positions is 12"),
        ("gpt", "labels", lambda x: x[:, 1:], r"'labels' has shape \[3, 12\].*\[3, 13\]"),
        ("t5", "decoder_tokens", lambda x: x[0], r"should have \[batch, length\]"),
        ("t5", "decoder_tokens", None, "no 'decoder_tokens'"),
    ],
)
def test_bad_batches_are_named(family, key, change, message):
    batch = tiny.batch()
    values = batch.pop(key)
    with pytest.raises(ModelError, match=message):
        prepare_batch(
            tiny.config(family, max_positions=12), batch | ({key: change(values)} if change else {})
        )


def test_numpy_batches_of_any_integer_type_are_taken():
    config, batch = tiny.config("bert"), tiny.batch()
    arrays = {
        key: values.numpy().astype("uint16" if key == "tokens" else "int32") for key, values in batch.items()
    }
    tiny.assert_close(prepare_batch(config, arrays), prepare_batch(config, batch), 0)


def test_configs_are_read_without_torch(tmp_path):
    model = tiny.model("top_k")
    save_model(model.config, model.state_dict(), tmp_path)
    script = (
        "import sys; from megalith.models import GptConfig, ModelConfig, read_config;"
        "assert read_config(sys.argv[1]).moe and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
