"""Settings that only save memory by lowering precision never stop a run."""

import pytest

from megalith.train import load_settings
from megalith.train.dialects.nemo import tuning
from tests.support import ROOT

FLAGS = (
    "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --max-position-embeddings 32 --seq-length 24 "
    "--micro-batch-size 2 --train-iters 4 --lr 0.01 --bf16 --data-path corpus --save run"
).split()


@pytest.mark.parametrize(
    "flag",
    [
        "--main-grads-dtype bf16",
        "--main-params-dtype fp16",
        "--exp-avg-dtype fp8",
        "--exp-avg-sq-dtype bf16",
        "--megatron-fsdp-main-grads-dtype bf16",
        "--megatron-fsdp-grad-comm-dtype bf16",
        "--moe-dispatch-fwd-dtype mxfp8",
        "--use-bnb-optimizer",
    ],
)
def test_a_flag_leaves_the_run_as_it_is_and_is_named(flag):
    settings = load_settings([*FLAGS, *flag.split()])
    assert settings.config == load_settings(FLAGS).config
    assert "only saves memory" in settings.without_effect[flag.split()[0]]


@pytest.mark.parametrize(
    "override",
    [
        "+model.optim.dtype=bf16",
        "+model.optim.with_scaled_states=true",
        "+trainer.amp_level=O2",
        "trainer.precision=bf16-true",
    ],
)
def test_a_nemo_key_leaves_the_run_as_it_is(override):
    given = [ROOT / "examples/nemo_gpt.yaml", "model.data.data_prefix=[corpus]", "trainer.precision=bf16"]
    assert load_settings([*given, override]).config == load_settings(given).config


def test_qlora_runs_as_lora():
    lora, qlora = (
        tuning.GPT.translate({"model.peft.peft_scheme": name, "model.peft.lora_tuning.adapter_dim": 4})
        for name in ("lora", "qlora")
    )
    assert (qlora.values, qlora.values["lora.rank"], qlora.problems) == (lora.values, 4, [])
