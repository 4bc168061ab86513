"""The NeMo 1.16 fixtures, cut into ranks and packed as NeMo, Lightning and Megatron-LM do it."""

import argparse
import io
import itertools
import re
import tarfile
import tempfile
from pathlib import Path

import torch
import yaml
from omegaconf import OmegaConf
from safetensors.torch import load_file

from megalith.models import load_model
from tests.support import FIXTURES, golden

NAMES = ("bert", "gpt", "t5", "t5_hf_converted")
CASES = golden("models/expected.json")
_BY_ROWS = r"word_embeddings|query_key_value|\.query\.|key_value|dense_h_to_4h|lm_head\.bias|tokens_head"
_BY_COLUMNS = r"(attention\.dense|dense_4h_to_h)\.weight"
_LAST_STAGE = r"final_layernorm|lm_head|binary_head|pooler|tokens_head"
# The axes of a fused projection's rows, as places in [heads, parts, channels].
LAYOUTS = {"interleaved": (0, 1, 2), "stacked": (1, 0, 2), "channel_major": (0, 2, 1)}


def settings(name, tensor=1, pipeline=1, **changes):
    config = dict(CASES[name]["config"])
    if stack := config.pop("encoder_and_decoder", None):
        config |= {"encoder": dict(stack), "decoder": dict(stack)}
    return config | {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline} | changes


def weights(name):
    return load_file(FIXTURES / "models" / f"{name}.safetensors")


def recorded(name):
    """The inputs and outputs that NeMo recorded."""
    return {
        key: torch.tensor(value) for key, value in (CASES[name]["inputs"] | CASES[name]["outputs"]).items()
    }


def fixture(name):
    """The model, and what NeMo recorded for it."""
    with tempfile.TemporaryDirectory() as folder:
        return load_model(write_nemo(Path(folder), name)), recorded(name)


def assert_gives_nemos_logits(model, name):
    case = recorded(name)
    if name == "bert":
        real = case["padding_mask"].bool()
        logits = model.logits(case["tokens"], real.sum(1), case["token_types"])[real]
        expected = case["lm_logits"][real]
    elif name == "gpt":
        logits, expected = model.logits(case["tokens"]), case["logits"]
    else:
        logits = model.logits(case["text_enc"], case["text_dec"], case["enc_mask"].sum(1))
        expected = case["logits"]
    torch.testing.assert_close(logits, expected[..., : logits.shape[-1]], atol=2e-5, rtol=0)


def split(name, tensor=1, pipeline=1, layout=None, state=None):
    """The state dict of each (tensor rank, stage). A T5's first stage has its encoder."""
    own = "stacked" if name == "t5_hf_converted" else "interleaved"
    ranks = {}
    for rank, stage in itertools.product(range(tensor), range(pipeline)):
        whole = _stage(state or weights(name), name, stage, pipeline)
        ranks[rank, stage] = {
            key: _shard(key, value, rank, tensor, LAYOUTS[own], LAYOUTS[layout or own]).clone()
            for key, value in whole.items()
        }
    return ranks


def _shard(key, value, rank, size, old, new):
    if "key_value" in key:
        sizes = (4, 3 if "query_key_value" in key else 2, 4)
        by_head = value.unflatten(0, [sizes[axis] for axis in old]).movedim((0, 1, 2), old)
        return by_head.chunk(size)[rank].movedim(new, (0, 1, 2)).flatten(0, 2)
    if re.search(_BY_ROWS, key):
        return value.chunk(size)[rank]
    return value.chunk(size, dim=1)[rank] if re.search(_BY_COLUMNS, key) else value


def _stage(state, name, stage, stages):
    if stages == 1:
        return state
    if name.startswith("t5"):
        return {key: state[key] for key in state if ("encoder" not in key) == stage}
    per_stage = len({found[0] for key in state if (found := re.search(r"layers\.\d+", key))}) // stages
    kept = {}
    for key, value in state.items():
        if layer := re.search(r"layers\.(\d+)", key):
            if int(layer[1]) // per_stage == stage:
                kept[key.replace(layer[0], f"layers.{int(layer[1]) % per_stage}")] = value
        elif stage == (stages - 1 if re.search(_LAST_STAGE, key) else 0):
            kept[key] = value
    if stage == stages - 1:
        kept["model.word_embeddings.weight"] = state["model.language_model.embedding.word_embeddings.weight"]
    return kept


def _nemo_folder(rank, stage, tensor, pipeline):
    if pipeline > 1:
        return f"tp_rank_{rank:02d}_pp_rank_{stage:03d}/"
    return f"mp_rank_{rank:02d}/" if tensor > 1 else ""


def saved(content, **options):
    stream = io.BytesIO()
    torch.save(content, stream, **options)
    return stream.getvalue()


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def nemo_members(name, tensor=1, pipeline=1, state=None, files=None, **changes):
    return {
        "./model_config.yaml": yaml.safe_dump(settings(name, tensor, pipeline, **changes)).encode(),
        **{f"./{file}": content for file, content in (files or {}).items()},
        **{
            f"./{_nemo_folder(*rank, tensor, pipeline)}model_weights.ckpt": saved(shard)
            for rank, shard in split(name, tensor, pipeline, state=state).items()
        },
    }


def write_nemo(folder, name, tensor=1, pipeline=1, mode="w", **changes):
    return write_tar(folder / "model.nemo", nemo_members(name, tensor, pipeline, **changes), mode)


def write_lightning(folder, name, tensor=1, pipeline=1, *, pickled_settings=False, state=None, **changes):
    """The keys have the prefix that megatron_amp_O2 gives them."""
    config = settings(name, tensor, pipeline, **changes)
    filename = "megatron--val_loss=2.31-step=100-consumed_samples=800.0.ckpt"
    for rank, shard in split(name, tensor, pipeline, state=state).items():
        path = folder / "checkpoints" / _nemo_folder(*rank, tensor, pipeline) / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        content = {
            "state_dict": {key.replace("model.", "model.module.", 1): value for key, value in shard.items()},
            "global_step": 100,
            "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
        }
        hparams = {"hyper_parameters": {"cfg": OmegaConf.create(config)}} if pickled_settings else {}
        torch.save(content | hparams, path)
    if not pickled_settings:
        (folder / "hparams.yaml").write_text(yaml.safe_dump({"cfg": config}))
    return folder / "checkpoints" / filename


def write_megatron(folder, name, tensor=1, pipeline=1, version=3, *, virtual=1, state=None, **changes):
    """Version 0 has old names, no version and the format of PyTorch before 1.6."""
    layout = {0: "stacked", 1: "channel_major"}.get(version, "interleaved")
    ranks = split(name, tensor, pipeline * virtual, layout, state)
    config = settings(name, tensor, pipeline)
    arguments = {
        **config.pop("encoder", {}),
        **config,
        "bias_gelu_fusion": True,
        "consumed_train_samples": 800,
    }
    arguments.pop("decoder", None)
    for rank, stage in itertools.product(range(tensor), range(pipeline)):
        content = {"args": argparse.Namespace(**arguments | changes), "iteration": 100}
        content |= {"checkpoint_version": float(version)} if version else {}
        for chunk in range(virtual):
            key = f"model{chunk}" if virtual > 1 else "model"
            content[key] = _nested(
                ranks[rank, chunk * pipeline + stage], old_names=version < 3 and name != "t5"
            )
        place = folder / "iter_0000100" / (f"mp_rank_{rank:02d}" + f"_{stage:03d}" * (pipeline > 1))
        place.mkdir(parents=True)
        torch.save(content, place / "model_optim_rng.pt", _use_new_zipfile_serialization=version > 0)
    (folder / "latest_checkpointed_iteration.txt").write_text("100\n")
    return folder


def _nested(state, old_names):
    tree = {}
    for key, value in state.items():
        key = re.sub(r"^enc_dec_model\.enc_dec_model\.(\w+)\.model", r"language_model.\1", key)
        key = re.sub(r"^enc_dec_model\.\w+_embedding\.", "language_model.embedding.", key)
        key = key.replace("enc_dec_model.tokens_head", "lm_head").removeprefix("model.")
        key = re.sub("^word_embeddings", "word_embeddings_for_head", key)
        if old_names:
            key = key.replace(".encoder.", ".transformer.").replace("self_attention", "attention")
        depth = 3 if ".embedding." in key else 2 if key.startswith("language_model") else 1
        *path, leaf = key.split(".", depth)
        branch = tree
        for part in path:
            branch = branch.setdefault(part, {})
        branch[leaf] = value
    return tree
