"""LoRA learns the tokens that its base lacks, and peft gives the same logits with its adapter."""

import shutil

import pytest
import torch

from megalith import models
from megalith.train import convert
from tests.train.runs import CALM_ADAM, VOCAB, assert_same_run, layout

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore")

LORA = ("lora.rank=2", "duration.steps=2", "validation.batches=1", "validation.test_batches=0", CALM_ADAM)
LLAMA = "norm=rmsnorm gated=true bias=false positions=rotary activation=silu tie_embeddings=false"
T5 = "norm=rmsnorm bias=false positions=relative max_positions=512 output_bias=false"
TOKENS = torch.arange(58, 72).view(2, 7)


@pytest.fixture
def grown(baseline, tmp_path):
    """Gives the settings of a run whose tokenizer has two tokens more than its base, which is in `base/`."""

    def settings(kind, model=""):
        own = [f"model.{setting}" for setting in model.split()]
        convert(baseline(kind, *own).folder, tmp_path / "base", to="hf")
        (tmp_path / "vocab.txt").write_text("\n".join([*VOCAB.read_text().split(), "ketch", "yawl"]))
        own += ["model.scale_attention=false", "model.ffn_dropout=0"] * (kind == "pairs")
        return kind, *own, *LORA, f"init_from={tmp_path}/base", f"tokenizer.vocab_file={tmp_path}/vocab.txt"

    return settings


@pytest.mark.parametrize(
    ("kind", "model", "auto"),
    [
        ("gpt", "", "ForCausalLM"),
        pytest.param("gpt", LLAMA, "ForCausalLM", marks=pytest.mark.slow),
        ("gpt", "vocab_size=80", "ForCausalLM"),  # The new tokens take spare rows, as in Qwen.
        pytest.param("pairs", f"{T5} scale_output=true", "ForSeq2SeqLM", marks=pytest.mark.slow),
        ("pairs", f"{T5} tie_embeddings=false", "ForSeq2SeqLM"),
        pytest.param("gpt", "positions=rotary tie_embeddings=false", "ForCausalLM", marks=pytest.mark.slow),
        pytest.param("bert", "activation=gelu", "", marks=pytest.mark.slow),
    ],
)
def test_new_rows_are_learnt_and_peft_has_them(run, grown, tmp_path, kind, model, auto):
    settings = grown(kind, model)
    learnt, frozen = run(*settings), run(*settings, "lora.embeddings=false")
    output = "token_head.weight" if "tie_embeddings" in model else "embedding.weight"
    assert (learnt.weights[output][70:72] != frozen.weights[output][70:72]).all()
    assert not learnt.weights["embedding.weight"].equal(frozen.weights["embedding.weight"])
    for result in (learnt, frozen):
        convert(result.folder, adapter := result.folder / "adapter", to="peft")
        theirs = getattr(peft, f"AutoPeftModel{auto}").from_pretrained(adapter)
        more = {"decoder_input_ids": TOKENS} if kind == "pairs" else {}
        expected = models.load_model(result.folder / "model").logits(TOKENS, *more.values())
        torch.testing.assert_close(theirs(input_ids=TOKENS, **more)[0], expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(models.load_model(adapter).logits(TOKENS, *more.values()), expected)


def test_such_a_run_resumes_without_its_base_on_another_layout(run, grown, tmp_path):
    settings = grown("gpt")
    whole = run(*settings)
    run(*settings, "duration.pause_every=1", name="paused")
    shutil.rmtree(tmp_path / "base")
    assert_same_run(run(*settings, *layout("2 tensor=2"), name="paused"), whole, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "split", ["4 pipeline=2 sharding=full", "4 tensor=2 sequence=true sharding=optimizer"]
)
def test_every_layout_trains_the_same_tables(run, grown, split):
    settings = grown("gpt")
    assert_same_run(run(*settings, *layout(split)), run(*settings), 2e-5)
