"""NeMo's, Lightning's and Megatron-LM's files give the logits that their own code gave."""

import json
import re
import tarfile
from functools import partial

import pytest
import torch
import yaml

from megalith.models import ModelError, load_model, open_model, read_weights
from tests.models import nemo, tiny
from tests.support import FIXTURES

SPLITS = [(1, 1), (2, 1), (1, 2), (2, 2)]
CONTAINERS = {
    "nemo": nemo.write_nemo,
    "gzipped": partial(nemo.write_nemo, mode="w:gz"),
    "lightning": nemo.write_lightning,
}


@pytest.mark.parametrize("name", nemo.NAMES)
@pytest.mark.parametrize("container", CONTAINERS)
def test_nemos_containers_at_each_split(container, name, tmp_path_factory):
    for split in SPLITS:
        path = CONTAINERS[container](tmp_path_factory.mktemp("old"), name, *split)
        nemo.assert_gives_nemos_logits(load_model(path), name)


@pytest.mark.parametrize("name", nemo.NAMES[:3])
@pytest.mark.parametrize("version", range(4))
def test_megatrons_versions_at_each_split(version, name, tmp_path_factory):
    for split in SPLITS:
        path = nemo.write_megatron(tmp_path_factory.mktemp("old"), name, *split, version)
        nemo.assert_gives_nemos_logits(load_model(path), name)


@pytest.mark.parametrize("split", SPLITS)
def test_a_t5_that_megatrons_arguments_cannot_describe_takes_an_hparams_file(split, tmp_path):
    name, hparams = "t5_hf_converted", tmp_path / "settings.yaml"
    for rank, state in nemo.split(name, *split).items():
        folder = tmp_path / "release" / (f"mp_rank_{rank[0]:02d}" + f"_{rank[1]:03d}" * (split[1] > 1))
        folder.mkdir(parents=True)
        torch.save({"iteration": 0, "model": state}, folder / "model_rng.pt")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("release")
    with pytest.raises(ModelError, match=r"does not record its model's settings.*--hparams"):
        open_model(tmp_path)
    hparams.write_text(yaml.safe_dump(nemo.settings(name)))
    weights = open_model(tmp_path, hparams=hparams).weights()
    tiny.assert_close(dict(weights), dict(nemo.fixture(name)[0].state_dict()), 0)


def test_virtual_stages_interleave_over_the_ranks(tmp_path):
    state = nemo.weights("gpt")
    for key in [key for key in state if ".layers." in key]:
        for more in (2, 4, 6):
            state[re.sub(r"\d+", lambda n, more=more: str(int(n[0]) + more), key, count=1)] = (
                state[key] + more
            )
    whole = nemo.write_megatron(tmp_path / "whole", "gpt", state=state, num_layers=8)
    virtual = nemo.write_megatron(tmp_path / "virtual", "gpt", 2, 2, virtual=2, state=state, num_layers=8)
    expected = dict(load_model(whole).state_dict())
    tiny.assert_close(dict(read_weights(virtual)), expected, 0)

    # Lightning keeps them under the same keys, beside an empty state_dict.
    for path in virtual.glob("iter_*/*/*.pt"):
        content = torch.load(path, weights_only=False)
        folder = tmp_path / re.sub(r"mp_rank_(\d+)_", r"tp_rank_\1_pp_rank_", path.parent.name)
        folder.mkdir()
        hparams = {"cfg": nemo.settings("gpt", 2, 2, num_layers=8)}
        chunks = {key: content[key] for key in ("model0", "model1")}
        torch.save({"state_dict": {}, "hyper_parameters": hparams, **chunks}, folder / "last.ckpt")
    tiny.assert_close(dict(read_weights(tmp_path / "last.ckpt")), expected, 0)


def test_a_lightning_checkpoint_s_pickled_settings_are_read(tmp_path):
    path = nemo.write_lightning(tmp_path, "t5", 2, 2, pickled_settings=True, hidden_dropout=0.25)
    nemo.assert_gives_nemos_logits(load_model(path), "t5")
    stored = open_model(next(tmp_path.rglob("*.ckpt")))
    assert (stored.config.hidden_dropout, stored.progress) == (0.25, "step 100, 800 samples consumed")


def test_a_training_file_serves_as_hparams(tmp_path):
    path, hparams = nemo.write_lightning(tmp_path, "gpt"), tmp_path / "gpt.yaml"
    changes = {"width": "${size}", "hidden_size": "${.width}", "ffn_hidden_size": "${model.vocab_size}"}
    text = yaml.safe_dump({"size": 16, "model": nemo.settings("gpt", **changes)})
    hparams.write_text(text.replace("1.0e-05", "1e-3"))
    config = open_model(path, hparams=hparams).config
    assert (config.hidden_size, config.ffn_size, config.norm_epsilon) == (16, 32, 1e-3)


def test_an_unpacked_archive_and_the_folders_within_a_megatron_one(tmp_path):
    with tarfile.open(nemo.write_nemo(tmp_path, "gpt", 2, 2)) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    rank = nemo.write_megatron(tmp_path / "lm", "gpt", 2) / "iter_0000100" / "mp_rank_01"
    for path in (tmp_path / "unpacked", rank.parent, rank, rank / "model_optim_rng.pt"):
        nemo.assert_gives_nemos_logits(load_model(path), "gpt")


def test_centred_norms_and_fused_gates_are_undone(tmp_path):
    state = {key: value - ("norm.weight" in key) * 1 for key, value in nemo.weights("gpt").items()}
    path = nemo.write_nemo(tmp_path, "gpt", state=state, normalization="layernorm1p")
    nemo.assert_gives_nemos_logits(load_model(path), "gpt")

    name = "t5_hf_converted"
    members = nemo.nemo_members(name, 2)
    for (rank, _), shard in nemo.split(name, 2).items():
        for key in [key for key in shard if "4h_2" in key]:
            gate = key.replace("4h_2", "4h")
            shard[gate] = torch.cat([shard[gate], shard.pop(key)])
        members[f"./mp_rank_{rank:02d}/model_weights.ckpt"] = nemo.saved(shard)
    members["./model_config.yaml"] = members["./model_config.yaml"].replace(b"geglu", b"fast-geglu")
    nemo.assert_gives_nemos_logits(load_model(nemo.write_tar(path, members)), name)


@pytest.fixture(params=["torch_dist", "zarr"])
def sharded(request, tmp_path):
    """A GPT that Megatron-Core saved at TP 2 x PP 2."""
    with tarfile.open(FIXTURES / "models" / f"megatron_core_{request.param}.tar.gz") as archive:
        archive.extractall(tmp_path / "core", filter="data")
    return tmp_path / "core"


def test_megatron_cores_checkpoints_alone_and_in_an_archive(sharded, tmp_path):
    case = {
        key: torch.tensor(value) for key, value in json.loads((sharded / "expected.json").read_text()).items()
    }
    stored, folder = open_model(sharded), sharded / "iter_0000007"
    assert stored.progress == "step 7, 56 samples consumed"
    files = (path for path in folder.rglob("*") if path.is_file())
    members = {f"model_weights/{path.relative_to(folder)}": path.read_bytes() for path in files}
    members["model_config.yaml"] = yaml.safe_dump(dict(stored.settings)).encode()
    for source in (sharded, nemo.write_tar(tmp_path / "core.nemo", members)):
        tiny.assert_close(load_model(source).logits(case["tokens"]), case["logits"], 2e-5)


def test_megatron_cores_lost_and_truncated_shards(sharded):
    shard = max([*sharded.glob("*/*.distcp"), *sharded.glob("*/*.weight/0*")])
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ModelError, match=f"{shard.name} is cut short"):
        open_model(sharded)
    shard.unlink()
    with pytest.raises(ModelError, match=f"lacks the shards .*{shard.name}"):
        open_model(sharded)
