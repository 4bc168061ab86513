"""Old checkpoints that are incomplete, damaged or hold more than weights."""

import pathlib
import sys
import tarfile
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megalith.models import ModelError, load_model, open_model, read_weights
from megalith.models.formats.byte_ranges import ByteRange
from megalith.models.formats.torch_files import read_torch_file, write_torch_file
from tests.models import nemo, tiny

LAYER = "model.language_model.encoder.layers.0"
BASES = {"Scaler": (), "Settings": (dict,), "History": (list,)}


class Touches:
    """Makes a file when it is unpickled in the usual way."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_unknown_classes_become_inert_and_nothing_runs(tmp_path, monkeypatch, zipped):
    module = types.ModuleType("not_installed")
    kinds = {name: type(name, bases, {"__module__": module.__name__}) for name, bases in BASES.items()}
    vars(module).update(kinds)
    scaler = kinds["Scaler"]()
    scaler.scale = torch.ones(1)
    marker, path = tmp_path / "ran", tmp_path / "last.ckpt"
    content = {
        "state_dict": nemo.weights("gpt"),
        "hyper_parameters": kinds["Settings"](cfg=nemo.settings("gpt")),
        "callbacks": [scaler, kinds["History"]([1, 2]), Touches(marker), {1, 2}],
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        torch.save(content, path, _use_new_zipfile_serialization=zipped)
        torch.load(path, weights_only=False)
    marker.unlink()  # An ordinary load did make it.
    nemo.assert_gives_nemos_logits(load_model(path), "gpt")
    assert not marker.exists()


def test_python_tags_in_hparams_are_not_run(tmp_path):
    path, marker = nemo.write_lightning(tmp_path, "gpt"), tmp_path / "ran"
    with (tmp_path / "hparams.yaml").open("a") as file:
        file.write(f"trainer: !!python/object/apply:os.mkdir [{marker}]\n")
    nemo.assert_gives_nemos_logits(load_model(path), "gpt")
    assert not marker.exists()


@pytest.mark.parametrize("member", ["../outside.txt", "./a/../../outside.txt", "{folder}/outside.txt"])
def test_a_member_that_points_outside_the_archive_is_refused(tmp_path, member):
    (tmp_path / "in").mkdir()
    members = nemo.nemo_members("gpt") | {member.format(folder=tmp_path): b"text"}
    with pytest.raises(ModelError, match=r"outside\.txt, that points outside the archive"):
        open_model(nemo.write_tar(tmp_path / "in" / "model.nemo", members))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["in", "model.nemo"]


def test_links_in_an_archive_are_not_followed(tmp_path):
    (tmp_path / "private.txt").write_text("private")
    with tarfile.open(path := nemo.write_nemo(tmp_path, "gpt"), "a") as archive:
        link = tarfile.TarInfo("vocab.txt")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "private.txt")
        archive.addfile(link)
    assert list(open_model(path).files) == ["model_config.yaml"]


@pytest.mark.parametrize("container", ["nemo", "gzipped", "lightning", "megatron", "old_megatron"])
def test_a_truncated_file_is_named(tmp_path, container):
    source = {
        "nemo": lambda: nemo.write_nemo(tmp_path, "gpt", 2),
        "gzipped": lambda: nemo.write_nemo(tmp_path, "gpt", mode="w:gz"),
        "lightning": lambda: nemo.write_lightning(tmp_path, "gpt"),
        "megatron": lambda: nemo.write_megatron(tmp_path, "gpt", 2),
        "old_megatron": lambda: nemo.write_megatron(tmp_path, "gpt", version=0),
    }[container]()
    file = source if source.is_file() else max(source.rglob("*.pt"))
    whole = file.read_bytes().rstrip(b"\0")
    for size in {0, 1, 512, 1024, len(whole) - 1, *range(100, len(whole), len(whole) // 12)}:
        file.write_bytes(whole[:size])
        with pytest.raises(ModelError, match=f"{file.name} is cut short or damaged.*copy it again"):
            open_model(source)


def test_missing_shards_are_listed(tmp_path):
    members = {
        name: content for name, content in nemo.nemo_members("gpt", 2, 2).items() if "pp_rank_001" not in name
    }
    with pytest.raises(
        ModelError, match="tensor rank 0 of pipeline rank 1; tensor rank 1 of pipeline rank 1"
    ):
        open_model(nemo.write_tar(tmp_path / "model.nemo", members))
    (nemo.write_megatron(tmp_path, "bert", 2) / "iter_0000100/mp_rank_00/model_optim_rng.pt").unlink()
    with pytest.raises(ModelError, match="lacks the shards of tensor rank 0"):
        open_model(tmp_path)


def test_tensors_that_do_not_fit_are_listed_together(tmp_path):
    state = nemo.weights("gpt") | {f"{LAYER}.adapter.weight": torch.ones(2)}
    state[f"{LAYER}.mlp.dense_h_to_4h.bias"] = torch.ones(6)
    del state[f"{LAYER}.input_layernorm.bias"]
    message = (
        r"missing: .*0.attention_norm.bias\n.*unexpected: .*0.adapter.weight\n.*up.bias is \[6\], not \[32\]"
    )
    with pytest.raises(ModelError, match=message):
        load_model(nemo.write_nemo(tmp_path, "gpt", 2, state=state))


def test_shards_that_do_not_belong_together(tmp_path):
    members, shard = nemo.nemo_members("gpt", 2), nemo.split("gpt", 4)[1, 0]
    del shard[f"{LAYER}.input_layernorm.bias"]
    members["./mp_rank_01/model_weights.ckpt"] = nemo.saved(shard)
    with pytest.raises(
        ModelError, match=r"(?s)embedding.weight is \[16, 16\] and \[8, 16\].*missing from some ranks"
    ):
        open_model(nemo.write_tar(tmp_path / "model.nemo", members))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt", {"position_embedding_type": "xpos"}, "position_embedding_type is 'xpos'"),
        ("gpt", {"transformer_block_type": "normformer"}, "transformer_block_type = 'normformer'"),
        ("gpt", {"num_moe_experts": 8}, "num_moe_experts = 8"),
        ("gpt", {"rotary_interleaved": True}, "rotary_interleaved = True"),
        ("gpt", {"num_attention_heads": 1}, "1 attention heads cannot have been split over 2"),
        ("gpt", {"hidden_size": None}, "'hidden_size' is missing"),
        ("gpt", {"hidden_size": "${oc.env:HOME}"}, "hidden_size: Input should be a valid integer"),
        ("t5", {"share_token_embeddings": False}, "share_token_embeddings = False"),
        ("t5", {"decoder": nemo.settings("t5")["decoder"] | {"activation": "geglu"}}, "differ in gated"),
    ],
)
def test_settings_that_would_give_other_logits_are_refused(tmp_path, name, changes, message):
    with pytest.raises(ModelError, match=message):
        open_model(nemo.write_nemo(tmp_path, name, 2, **changes))


def test_what_is_near_a_checkpoint_but_is_none(tmp_path):
    nemo.write_lightning(tmp_path, "gpt")
    with pytest.raises(ModelError, match=r"folder of checkpoints; name one of them, such as .*step=100"):
        open_model(tmp_path)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    with pytest.raises(ModelError, match="says '5', which is not there"):
        open_model(tmp_path)
    (tmp_path / "lfs.ckpt").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        open_model(tmp_path / "lfs.ckpt")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    with pytest.raises(ModelError, match="save its state_dict"):
        open_model(tmp_path / "module.pt")


def test_only_plausible_padding_is_trimmed(tmp_path):
    name = "model.language_model.embedding.word_embeddings.weight"
    stored = open_model(
        nemo.write_nemo(tmp_path, "gpt", state=nemo.weights("gpt") | {name: torch.ones(2048, 16)})
    )
    for tokens, rows in ((2000, 2000), (30, 2048)):
        weights = stored.weights(stored.config.model_copy(update={"vocab_size": tokens}))
        assert len(weights["embedding.weight"]) == rows
    assert len(read_weights(tmp_path / "model.nemo")["embedding.weight"]) == 2048


@given(
    shape=st.lists(st.integers(1, 4), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.int64]),
    zipped=st.booleans(),
)
def test_torch_files_agree_with_torchs_own_reader_and_writer(tmp_path_factory, shape, dtype, zipped):
    whole = torch.arange(200).to(dtype)
    view = whole[5 : 5 + torch.Size(shape).numel()].view(shape)
    state = {"view": view, "flipped": view.permute(list(range(len(shape)))[::-1]), "whole": whole}
    path = tmp_path_factory.getbasetemp() / "tensors.pt"
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    tiny.assert_close(
        {key: lazy.read() for key, lazy in read_torch_file(ByteRange.of(path)).items()}, state, 0
    )
    with path.open("wb") as file:
        write_torch_file(state, file)
    tiny.assert_close(dict(torch.load(path, weights_only=True)), state, 0)
