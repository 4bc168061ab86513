import json

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

from megalith.models import (
    ModelError,
    build_model,
    load_model,
    load_weights,
    read_config,
    read_weights,
    save_model,
)
from tests.models import tiny

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "vocab_size": 8,
}


@pytest.fixture
def folder(tmp_path):
    model = tiny.model("bert")
    save_model(model.config, model.state_dict(), tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_saved_model_comes_back(family, folder):
    model = tiny.model(family)
    save_model(model.config, model.state_dict(), folder)
    loaded = load_model(str(folder))
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
    assert read_config(folder) == loaded.config == model.config
    assert not loaded.training and all(parameter.requires_grad for parameter in loaded.parameters())
    tiny.assert_close(loaded.state_dict(), model.state_dict(), 0)


def test_half_weights_load_as_fp32_under_another_config(folder):
    save_model(tiny.config("gpt"), tiny.model("gpt").bfloat16().state_dict(), folder)
    model = load_model(folder, config=tiny.config("gpt", hidden_dropout=0.4))
    assert (model.embedding.weight.dtype, model.decoder.dropout.p) == (torch.float32, 0.4)


def test_one_error_lists_all_that_does_not_fit_and_nothing_is_changed(folder):
    weights = dict(read_weights(folder)) | {"stray": torch.ones(1), "embedding.weight": torch.ones(3, 16)}
    del weights["encoder.norm.bias"]
    model = build_model(tiny.config("bert"))
    message = (
        r"missing: encoder.norm.bias\n.*unexpected: stray\n.*embedding.weight is \[3, 16\], not \[29, 16\]"
    )
    with pytest.raises(ModelError, match=message):
        load_weights(model, weights)
    assert (model.encoder.norm.weight == 1).all()
    with pytest.raises(ModelError, match=message):
        save_model(model.config, weights, folder)


def test_fresh_names_may_be_absent_on_either_side(folder):
    weights = read_weights(folder)
    headless = build_model(tiny.config("bert", sentence_head_layers=0))
    assert load_weights(headless, weights, fresh=["sentence_head."]) == []
    model = build_model(tiny.config("bert", sentence_head_layers=1))
    kept = load_weights(model, headless.state_dict(), fresh=["sentence_head.", "token_head."])
    assert kept == ["sentence_head.layers.0.weight", "sentence_head.layers.0.bias"]
    assert torch.equal(model.token_head.norm.weight, weights["token_head.norm.weight"])


def test_a_failed_save_leaves_the_old_model(folder, monkeypatch):
    def full_disk(tensors, path, **_):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr("megalith.models.formats.writing.write_safetensors", full_disk)
    with pytest.raises(ModelError, match="No space left"):
        save_model(tiny.config("gpt"), tiny.model("gpt").state_dict(), folder)
    assert load_model(folder).config.family == "bert"
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "does not exist"),
        ("t5.nemo", "does not exist"),
        ("config.json", "is a file of no known kind"),
        ("..", "has no config"),
    ],
)
def test_sources_that_are_no_model(folder, name, message):
    with pytest.raises(ModelError, match=message):
        read_config(str(folder / name))


def test_a_name_that_is_neither_a_folder_nor_on_the_hub(monkeypatch):
    def offline(name, filename, revision):
        raise LocalEntryNotFoundError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(ModelError, match=r"runs/typo does not exist as a folder.*hub"):
        read_config("runs/typo")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"megalith_format": 2}, "format is 2.*upgrade"),
        ({"megalith_format": 1, "model": {"family": "gpt"}}, "num_layers: Field required"),
        ({"model_type": "mamba"}, "model_type is 'mamba'; bert"),
        ({"model_type": "llama", "rope_scaling": {"type": "linear"}}, "'factor' is missing"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative_key"),
        (LLAMA | {"rope_scaling": {"rope_type": "longrope"}}, "rotary scaling is 'longrope'"),
        (LLAMA | {"hidden_act": "mish"}, "activation is 'mish'"),
        (LLAMA | {"mlp_bias": True}, "mlp_bias"),
        ([], "JSON object"),
    ],
)
def test_configs_that_cannot_be_used(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=f"config.json.*{message}"):
        read_config(tmp_path)


def test_a_config_with_a_byte_order_mark(tmp_path):
    settings = LLAMA | {"model_type": "mistral", "sliding_window": 64, "num_key_value_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    assert read_config(tmp_path).window == 64


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_truncated_files(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(ModelError, match=f"{name}.*copy it again"):
        load_model(folder)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (None, "a.safetensors is only weights"),
        ("b.safetensors", "lacks the shards b"),
        ("../b", "same folder"),
    ],
)
def test_absent_weights(folder, shard, message):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    if shard:
        index = {"weight_map": {"x": "a.safetensors", "y": shard}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match=message):
        read_weights(folder)
