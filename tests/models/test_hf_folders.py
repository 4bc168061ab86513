"""A folder's keys and tensors mean what they mean to transformers, or are refused by name."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megalith.models import ModelError, load_model, read_config, save_hf_model
from megalith.models.architectures import ARCHITECTURES
from tests.models import tiny
from tests.models.exports import largest_difference
from tests.models.test_transformers_parity import PEERS, twins

HEAD = torch.randn(tiny.VOCABULARY, 16, generator=torch.Generator().manual_seed(1))


def edited(name, folder, settings=None, tensors=None):
    """Gives transformers' class for the folder. A setting of ... is left out."""
    _, peer = twins(name, folder / "sharded")
    peer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | (settings or {})
    (folder / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if value is not ...})
    )
    stored = {
        key: tensor.clone()
        for key, tensor in (load_file(folder / "model.safetensors") | (tensors or {})).items()
    }
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return getattr(transformers, PEERS[name][0])


@pytest.mark.parametrize(
    ("name", "settings", "tensors"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        (
            "llama",
            {"rope_parameters": ..., "rope_theta": 70, "rope_scaling": {"type": "linear", "factor": 3.0}},
            {},
        ),
        ("llama", {"sliding_window": 2}, {}),
        ("gpt2", {"tie_word_embeddings": ...}, {"lm_head.weight": HEAD}),
        ("gpt2", {"n_head": ..., "num_attention_heads": 2, "model_type": ...}, {}),
        ("gpt_neox", {"rope_parameters": ..., "rotary_pct": 1.0, "rotary_emb_base": 30}, {}),
        ("bert", {}, {"cls.predictions.decoder.weight": HEAD, "cls.predictions.decoder.bias": HEAD[:, 0]}),
        ("t5", {}, {"lm_head.weight": HEAD}),
        ("t5", {}, {"encoder.embed_tokens.weight": HEAD, "decoder.embed_tokens.weight": HEAD}),
        ("gated_t5", {"dense_act_fn": "silu"}, {}),
        ("gated_t5", {"scale_decoder_outputs": ..., "tie_word_embeddings": False}, {}),
        ("mt5", {"tie_word_embeddings": ..., "feed_forward_proj": ...}, {"lm_head.weight": HEAD}),
    ],
)
def test_what_changes_logits_is_honoured(name, settings, tensors, tmp_path):
    peer = edited(name, tmp_path, settings, tensors).from_pretrained(tmp_path)
    assert largest_difference(load_model(tmp_path), peer) < 1e-5


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda architecture: architecture.name)
def test_a_key_that_is_absent_has_transformers_default(architecture, tmp_path):
    # GLM's default sizes give an odd number of rotary channels.
    given = {"head_dim": 128} if architecture.model_type == "glm4_moe" else {}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": architecture.model_type, **given}))
    bare = read_config(tmp_path)
    transformers.AutoConfig.for_model(architecture.model_type, **given).save_pretrained(tmp_path)
    assert architecture.to_settings(bare) == architecture.to_settings(read_config(tmp_path))


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("t5", {}, {"decoder.embed_tokens.weight": HEAD}, "decoder.embed_tokens.weight differ"),
        ("gpt_neox", {"attention_bias": False}, {}, "attention_bias = False"),
        ("llama", {"is_causal": False}, {}, "is_causal = False"),
        ("roformer", {"rotary_value": True}, {}, "rotary_value = True"),
        (
            "bert",
            {"architectures": ["BertForMultipleChoice"]},
            {"classifier.weight": HEAD},
            "a BertForMultipleChoice",
        ),
    ],
)
def test_the_rest_is_refused_by_name(name, settings, tensors, message, tmp_path):
    edited(name, tmp_path, settings, tensors)
    with pytest.raises(ModelError, match=message):
        load_model(tmp_path)


def test_a_models_end_tokens_come_in_and_go_out(tmp_path):
    edited("llama", tmp_path, {"eos_token_id": 5})
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [6, 7, 50256]}')
    model = load_model(tmp_path)
    save_hf_model(model.config, model.state_dict(), tmp_path / "out", {"eos": 1, "eod": 7})
    assert transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out"
    ).generation_config.eos_token_id == [1, 7, 6]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adapter_config.json", "a PEFT adapter"),
        ("Model-Q4.GGUF", "a GGUF model"),
        ("tf_model.h5", "a TensorFlow model"),
        ("model.safetensors", "a Git LFS pointer"),
    ],
)
def test_a_file_of_another_kind_is_named(name, message, tmp_path):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1")
    if name != "adapter_config.json":
        transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"{name} is {message}"):
        load_model(tmp_path)
