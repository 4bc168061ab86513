"""The number format of what `convert` writes."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megalith.models import MoeConfig, read_weights, save_model
from megalith.train import convert
from tests.models import tiny
from tests.support import megalith


def saved(folder, dtype, family="gpt", **changes):
    model = tiny.model(family, **changes)
    weights = {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}
    save_model(model.config, weights, folder)
    return weights


@pytest.mark.parametrize("name", ["out", "out-hf", "out.nemo"])
@pytest.mark.parametrize(
    ("own", "option", "expected"),
    [
        (torch.bfloat16, None, torch.bfloat16),
        (torch.float32, "fp16", torch.float16),
        (torch.float16, "fp32", torch.float32),
    ],
)
def test_weights_take_the_given_dtype_or_keep_their_own(tmp_path, name, own, option, expected):
    weights, is_hf = saved(tmp_path / "in", own), name == "out-hf"
    words = ["--to", "hf"] * is_hf + ["--dtype", option] * bool(option)
    assert megalith("convert", tmp_path / "in", tmp_path / name, *words).exit_code == 0
    for key, tensor in read_weights(tmp_path / name).items():
        assert tensor.dtype == expected and torch.equal(
            tensor[: len(weights[key])], weights[key].to(expected)
        )
    if is_hf:
        assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name).dtype == expected


def test_gemmas_norms_come_back_in_bf16_bit_for_bit(tmp_path):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "head_dim": 8,
        "vocab_size": 29,
    }
    peer = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**sizes))
    tiny.shaken(peer).bfloat16().save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "out", to="hf")
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("in", "out"))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_a_routers_bias_is_not_rounded_and_an_overflow_is_refused(tmp_path):
    weights = saved(tmp_path / "in", torch.float32, moe=MoeConfig(num_experts=2, bias_rate=1e-3))
    convert(tmp_path / "in", tmp_path / "out", dtype="bf16")
    wide = [name for name, tensor in read_weights(tmp_path / "out").items() if tensor.dtype == torch.float32]
    assert wide == ["decoder.blocks.1.mlp.router.choice_bias"]
    weights["embedding.weight"][0, 0] = 1e6
    save_model(tiny.config("gpt", moe=MoeConfig(num_experts=2, bias_rate=1e-3)), weights, tmp_path / "in")
    result = megalith("convert", tmp_path / "in", tmp_path / "half", "--dtype", "fp16")
    assert (
        result.exit_code == 2 and "too large for fp16" in result.stderr and not (tmp_path / "half").exists()
    )
