"""Settings that only save memory by lowering precision never stop a run."""

import pytest

from megalith.train import load_settings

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
        "--use-bnb-optimizer",
    ],
)
def test_a_flag_leaves_the_run_as_it_is_and_is_named(flag):
    settings = load_settings([*FLAGS, *flag.split()])
    assert settings.config == load_settings(FLAGS).config
    assert "fp32" in settings.without_effect[flag.split()[0]]
