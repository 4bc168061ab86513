"""Models on their way out, to transformers and to NeMo."""

import io
import json
import tarfile

import pytest
import torch
import yaml
from pydantic import TypeAdapter

from megalith.models import (
    ModelConfig,
    ModelError,
    hf_problem,
    load_model,
    open_model,
    read_config,
    save_hf_model,
    save_nemo_model,
)
from megalith.models.architectures import ARCHITECTURES
from tests.models import nemo, tiny
from tests.models.exports import largest_difference, load_in_transformers
from tests.support import ROOT, hub

GOOGLE_BERT = {"token_head_layers": 1, "activation": "gelu"}
T5 = {"output_bias": False, "scale_attention": False}
EXPORTS = {
    "Bert": ("post_norm_bert", GOOGLE_BERT),
    "Bert untied": ("post_norm_bert", {**GOOGLE_BERT, "tie_embeddings": False, "activation": "relu"}),
    "Bert without pairs": ("post_norm_bert", {**GOOGLE_BERT, "sentence_head_layers": 0, "token_types": 0}),
    "MegatronBert": ("bert", {"activation": "gelu"}),
    "RoFormer": ("post_norm_bert", {**GOOGLE_BERT, "positions": "rotary", "sentence_head_layers": 0}),
    "RoFormer from pairs": ("post_norm_bert", {"token_head_layers": 1, "positions": "rotary"}),
    "GPT2": ("gpt", {}),
    "GPTNeoX": ("gpt", {"positions": "rotary"}),
    "GPTNeoX partly turned": (
        "gpt",
        {
            "positions": "rotary",
            "rotary_fraction": 0.5,
            "rotary_base": 50,
            "rotary_interpolation": 2,
            "tie_embeddings": False,
        },
    ),
    "GPT2 untied": ("gpt", {"tie_embeddings": False, "scale_attention": False, "ffn_size": 24}),
    "Llama": ("llama", {"rotary_base": 50, "rotary_interpolation": 2, "head_size": 8}),
    "Llama tied": ("llama", {"tie_embeddings": True, "bias": True, "activation": "gelu_tanh"}),
    "T5 v1.0": ("google_t5", {**T5, "activation": "relu", "scale_output": True, "num_decoder_layers": 1}),
    "T5 v1.1": ("google_t5", {**T5, "gated": True, "tie_embeddings": False}),
    "T5 tied and scaled": ("google_t5", {"output_bias": False, "gated": True, "activation": "gelu"}),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_transformers_gives_the_same_logits_and_so_does_reading_it_back(name, tmp_path):
    family, changes = EXPORTS[name]
    model = tiny.model(family, **changes).eval()
    save_hf_model(model.config, model.state_dict(), tmp_path)
    peer = load_in_transformers(tmp_path)
    assert type(peer).__name__.startswith(name.split()[0])
    assert largest_difference(model, peer) < 1e-5
    assert largest_difference(load_model(tmp_path), peer) < 1e-5


@pytest.mark.parametrize(
    "architecture",
    [a for a in ARCHITECTURES if any(name.split()[0] == a.name for name in EXPORTS)],
    ids=lambda architecture: architecture.name,
)
def test_every_architecture_reads_back_exactly_what_it_wrote(architecture, tmp_path):
    family, changes = next(case for name, case in EXPORTS.items() if name.split()[0] == architecture.name)
    model, first, second = tiny.model(family, **changes), tmp_path / "first", tmp_path / "second"
    save_hf_model(model.config, model.state_dict(), first)
    stored = open_model(first)
    tiny.assert_close(dict(stored.weights()), dict(model.state_dict()), 0)
    # Reading fills in sizes that were null, so the configs are compared as they are written.
    save_hf_model(stored.config, stored.weights(), second)
    settings = json.loads((first / "config.json").read_text())
    assert settings["model_type"] == architecture.model_type
    assert json.loads((second / "config.json").read_text()) == settings


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_config_exports(path):
    given = yaml.safe_load(path.read_text())
    config = (
        TypeAdapter(ModelConfig).validate_python(given["model"])
        if "model" in given
        else read_config(hub(given["init_from"]))
    )
    assert hf_problem(config) is None


def test_megatrons_two_gelus_are_warned_of(tmp_path, caplog):
    model = tiny.model("bert").eval()
    save_hf_model(model.config, model.state_dict(), tmp_path)
    assert "masked-token logits differ slightly" in caplog.text
    peer = load_in_transformers(tmp_path)
    assert 1e-5 < largest_difference(model, peer) < 1e-3
    model.token_head.activation = "gelu_tanh"  # Nothing else differs.
    assert largest_difference(model, peer) < 1e-5
    tiny.assert_close(load_model(tmp_path).state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize(
    ("save", "family", "reason"),
    [
        (save_hf_model, "top_k", "GPT2 cannot express this model: moe is set"),
        (save_hf_model, "t5", "T5 cannot express this model: positions is learned, not relative; norm is"),
        (save_hf_model, "post_norm_bert", "token_head_layers is 2, not 0 or 1"),
        (save_nemo_model, "llama", "NeMo 1.x has no such GPT: num_kv_heads is 2, not 4"),
        (save_nemo_model, "top_k", "moe is set"),
    ],
)
def test_what_the_target_cannot_express_is_refused(save, family, reason, tmp_path):
    with pytest.raises(ModelError, match=reason):
        save(tiny.config(family), {}, tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("sharded", [False, True])
def test_pytorch_model_bin_is_read(tmp_path, sharded):
    model = tiny.model("llama")
    save_hf_model(model.config, model.bfloat16().state_dict(), tmp_path)
    expected, state = load_model(tmp_path).state_dict(), load_in_transformers(tmp_path).state_dict()
    (tmp_path / "model.safetensors").unlink()
    places = {key: f"part{len(key) % 2}.bin" if sharded else "pytorch_model.bin" for key in state}
    for file in set(places.values()):
        torch.save({key: state[key] for key in state if places[key] == file}, tmp_path / file)
    if sharded:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    tiny.assert_close(load_model(tmp_path).state_dict(), expected, 0)


def unpack(path):
    """As NeMo does it."""
    with tarfile.open(path, "r:") as archive:
        members = {member.name: archive.extractfile(member).read() for member in archive}
    state = torch.load(io.BytesIO(members["./model_weights.ckpt"]), weights_only=True)
    return yaml.safe_load(members["./model_config.yaml"]), dict(state), members


@pytest.mark.parametrize("name", nemo.NAMES)
def test_an_archive_has_nemos_own_tensors_and_settings(name, tmp_path):
    model, _ = nemo.fixture(name)
    save_nemo_model(model.config, model.state_dict(), tmp_path / "out.nemo")
    settings, state, _ = unpack(tmp_path / "out.nemo")
    tiny.assert_close(state, nemo.split(name, layout="interleaved")[0, 0], 0)
    ours, theirs = (part.get("encoder", part) for part in (settings, nemo.settings(name)))
    # Layer scaling cancels out, and is written as off.
    common = ours.keys() & theirs.keys() - {"apply_query_key_layer_scaling", "masked_softmax_fusion"}
    assert len(common) >= 6
    assert {key: ours[key] for key in common} == {key: theirs[key] for key in common}
    assert open_model(tmp_path / "out.nemo").config == model.config


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("post_norm_bert", {"activation": "gelu", "scaled_init": False, "sentence_head_layers": 3}),
        ("post_norm_bert", {**GOOGLE_BERT, "scaled_init": False, "sentence_head_layers": 0}),
        ("bert", {"activation": "gelu", "sentence_head_layers": 0, "token_types": 0}),
        ("llama", {"num_kv_heads": None, "rotary_fraction": 0.5}),
        ("t5", {"num_decoder_layers": 1, "final_dropout": True}),
        ("google_t5", {"gated": True, "tie_embeddings": False}),
    ],
)
def test_an_archive_comes_back_with_its_files(family, changes, tmp_path):
    model, path = tiny.model(family, ffn_size=24, **changes), tmp_path / "out.nemo"
    save_nemo_model(
        model.config, model.state_dict(), path, {"vocab.txt": b"words"}, {"vocab_file": "vocab.txt"}
    )
    loaded = load_model(path)
    assert loaded.config == model.config
    tiny.assert_close(loaded.state_dict(), model.state_dict(), 0)
    settings, _, members = unpack(path)
    assert members[settings["tokenizer"]["vocab_file"].replace("nemo:", "./")] == b"words"
    # Where they are shared, NeMo would load the decoder's positions over the encoder's.
    assert settings.get("share_token_embeddings", True) == (family != "t5")
