"""A conversion keeps every weight, or names it. Folders from before model_type load."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megalith import models
from tests.models import nemo
from tests.models.exports import largest_difference

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 24}
SIZES |= {"vocab_size": 30, "initializer_range": 0.3}
TOKENS = torch.arange(3, 17).view(2, 7)


def saved(name, folder, extra=None, **settings):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings or SIZES)).eval()
    model.save_pretrained(folder)
    if extra:
        tensors = load_file(folder / "model.safetensors") | extra
        save_file({key: one.clone() for key, one in tensors.items()}, folder / "model.safetensors")
    return model


def left_out(source):
    stored = models.open_model(source)
    return stored.left_out(stored.weights())


@pytest.mark.parametrize("name", ["BertModel", "RobertaModel", "MegatronBertModel"])
def test_a_pooler_goes_in_and_comes_out(name, tmp_path, caplog):
    before = saved(name, tmp_path / "in")
    model = models.load_model(tmp_path / "in")
    models.save_model(model.config, model.state_dict(), tmp_path / "ours")
    models.save_hf_model(model.config, models.read_weights(tmp_path / "ours"), tmp_path / "out")
    after = transformers.AutoModel.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(after(TOKENS).pooler_output, before(TOKENS).pooler_output)
    assert "left out" not in caplog.text
    cut = ["the first 2 rows of embeddings.position_embeddings.weight"]
    assert left_out(tmp_path / "in") == cut * (name == "RobertaModel") and not left_out(tmp_path / "out")
    assert not hasattr(
        models.load_model(tmp_path / "in", config=model.config.model_copy(update={"pooler": False})), "pooler"
    )


def test_each_writer_keeps_a_pooler_or_names_it(tmp_path, caplog):
    config = models.BertConfig(
        num_layers=1,
        hidden_size=8,
        num_heads=2,
        vocab_size=9,
        sentence_head_layers=0,
        token_types=0,
        pooler=True,
    )
    google = config.model_copy(update={"norm_position": "post", "activation": "gelu", "token_types": 2})
    for kept in (google, google.model_copy(update={"pooler": False})):
        weights = dict(models.initial_weights(kept))
        models.save_nemo_model(kept, weights, tmp_path / "a.nemo")
        torch.testing.assert_close(dict(models.read_weights(tmp_path / "a.nemo")), weights)
        assert not left_out(tmp_path / "a.nemo") and not caplog.text
    rotary = google.model_copy(update={"positions": "rotary"})
    for save, lossy in ((models.save_nemo_model, config), (models.save_hf_model, rotary)):
        save(lossy, models.initial_weights(lossy), tmp_path / save.__name__)
        assert caplog.messages.pop().endswith("left out: pooler.bias, pooler.weight.")


def test_what_a_folder_has_and_its_model_does_not_use_is_named(tmp_path):
    unused = {"bert.pooler.dense.weight": torch.randn(16, 16), "cls.predictions.bias": torch.randn(30)}
    constant = {"bert.embeddings.position_ids": torch.arange(512)[None]}
    saved("BertForTokenClassification", tmp_path, unused | constant)
    modules = [{"path": "1_Pooling", "type": "models.Pooling"}, {"path": "2_Dense", "type": "models.Dense"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    assert left_out(tmp_path) == [*unused, "the layer in 2_Dense/"]


@pytest.mark.parametrize("write", [nemo.write_nemo, nemo.write_lightning, nemo.write_megatron])
def test_shards_and_copies_are_accounted_for(write, tmp_path):
    for name in ("bert", "t5"):
        (tmp_path / name).mkdir()
        assert left_out(write(tmp_path / name, name, 2, 2)) == []
    state = nemo.weights("gpt")
    table = state["model.language_model.embedding.word_embeddings.weight"]
    for head, count in ((table, 0), (table + 1, 1)):  # The settings say that it is tied.
        (folder := tmp_path / str(count)).mkdir()
        found = left_out(
            write(folder, "gpt", state=state | {"model.language_model.output_layer.weight": head})
        )
        assert [name.endswith("output_layer.weight") for name in found] == [True] * count


@pytest.mark.parametrize(
    ("name", "settings", "file"),
    [
        ("BertForMaskedLM", SIZES, "config.json"),
        ("BertForPreTraining", SIZES, "bert_config.json"),
        ("RobertaForMaskedLM", SIZES, "config.json"),
        ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 1, "n_head": 4, "vocab_size": 30}, "config.json"),
    ],
)
def test_a_config_with_no_model_type_is_told_by_its_weights(name, settings, file, tmp_path):
    peer = saved(name, tmp_path, **settings | {"pad_token_id": 1, "vocab_size": 300})
    config = json.loads((tmp_path / "config.json").read_text())
    del config["model_type"], config["architectures"]
    (tmp_path / "config.json").unlink()
    (tmp_path / file).write_text(json.dumps(config))
    assert largest_difference(models.load_model(tmp_path), peer) < 1e-5
    save_file({"electra.embeddings.word_embeddings.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(models.ModelError, match="has no model_type"):
        models.load_model(tmp_path)
