"""Users' own spellings of layouts: NeMo's keys, Megatron's flags and their launch script."""

import re
import subprocess
from unittest.mock import patch

import pytest

from megalith.train import load_settings, train
from megalith.train.config.fields import flatten
from megalith.train.dialects.command_line import DIALECTS
from tests.ranks import on_ranks
from tests.support import FIXTURES, megalith, shared
from tests.train.runs import Run

FLAGS = (
    "--num-layers 8 --hidden-size 16 --num-attention-heads 4 --seq-length 8 --max-position-embeddings 8 --lr 0.1 "
    "--micro-batch-size 1 --train-iters 1 --tokenizer-type BertWordPieceLowerCase --vocab-file v --data-path d"
)
PIPELINE, RECOMPUTE = "pipeline_model_parallel_size=2", "activations_checkpoint"
BLOCK = f"{PIPELINE} {RECOMPUTE}_granularity=full {RECOMPUTE}_method=block"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("tensor_model_parallel_size=2 sequence_parallel=true", "parallel.tensor=2 parallel.sequence=True"),
        (
            f"{PIPELINE} virtual_pipeline_model_parallel_size=3",
            "parallel.pipeline=2 parallel.virtual_stages=3",
        ),
        (f"{PIPELINE} pipeline_model_parallel_split_rank=1", "parallel.encoder_stages=1"),
        ("expert_model_parallel_size=2", "parallel.expert=2"),
        ("optim.name=distributed_fused_adam", "parallel.sharding=optimizer"),
        ("fsdp=true fsdp_grad_reduce_dtype=bf16", "parallel.sharding=full precision.reduce_dtype=bf16"),
        ("fsdp=true fsdp_sharding_strategy=grad", "parallel.sharding=gradients"),
        ("fsdp=true fsdp_sharding_strategy=hybrid", "parallel.sharding=full parallel.shard_within_node=True"),
        ("fsdp=true optim.name=distributed_fused_adam", "parallel.sharding=full"),
        (f"{RECOMPUTE}_granularity=selective {RECOMPUTE}_method=uniform", "memory.recompute=selective"),
        (
            f"{RECOMPUTE}_granularity=full {RECOMPUTE}_num_layers=2",
            "memory.recompute=full memory.recompute_layers=2",
        ),
        (f"{BLOCK} {RECOMPUTE}_layers_per_pipeline=1.5", "memory.fewer_layers_per_stage=1.5"),
        (
            f"{BLOCK} num_micro_batches_with_partial_activation_checkpoints=0",
            "memory.partial_micro_batches=0",
        ),
        ("cpu_offloading=true", "memory.offload=True memory.offload_layers=11 memory.offload_weights=True"),
        ("cpu_offloading=true cpu_offloading_activations=false", "memory.offload_activations=False"),
        ("fp32_residual_connection=true", "precision.fp32_residual=True"),
        ("fp16_lm_cross_entropy=true", "precision.half_softmax=True"),
        (
            "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2",
            "parallel.virtual_stages=2",
        ),
        ("--num-experts 4 --expert-model-parallel-size 2", "parallel.expert=2"),
        ("--use-distributed-optimizer --overlap-grad-reduce", "parallel.sharding=optimizer"),
        ("--use-torch-fsdp2", "parallel.sharding=full"),
        (
            "--checkpoint-activations --distribute-saved-activations",
            "memory.recompute=full parallel.sequence=True",
        ),
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 3",
            "memory.recompute_layers=3",
        ),
    ],
)
def test_each_key_reaches_its_field(given, expected):
    if given.startswith("--"):
        arguments = f"{FLAGS} {given}".split()
    else:
        keys = f"data.data_prefix=[d] {given}".split()
        arguments = [FIXTURES / "settings/megatron_gpt.yaml", *(f"++model.{key}" for key in keys)]
    values = flatten(load_settings(arguments).config.model_dump(mode="json"))
    assert set(expected.split()) <= {f"{field}={value}" for field, value in values.items()}


def test_no_parallel_recompute_or_offload_key_is_refused():
    about_layout = re.compile(
        "parallel|pipeline|recompute|activations|checkpointing$|offload|fsdp|distribute"
    )
    fates = {o.key: o.fate for dialect in DIALECTS for o in dialect.options if about_layout.search(o.key)}
    assert len(fates) > 40
    # These ask for other weights, and Megatron itself refuses the last.
    assert [key for key, fate in fates.items() if fate == "refused"] == [
        "--data-parallel-random-init",
        "--model-parallel-size",
    ]


@pytest.fixture
def bpe_data(tmp_path):
    """Gives a folder with vocab.json, merges.txt and the dataset corpus_text_document."""
    corpus, kind = tmp_path / "corpus.jsonl", ("--tokenizer-type", "GPT2BPETokenizer")
    corpus.write_bytes(4 * (FIXTURES / "text" / "corpus.jsonl").read_bytes())
    folder = tmp_path / "data"
    megalith("tokenizer", "train", "--input", corpus, *kind, "--vocab-size", 301, "--output", folder)
    files = ("--vocab-file", folder / "vocab.json", "--merge-file", folder / "merges.txt")
    megalith(
        "preprocess", "--input", corpus, *kind, *files, "--append-eod", "--output-prefix", folder / "corpus"
    )
    return folder


def assert_trains_and_resumes(printed, checkpoints, *more):
    """Runs the command that a script has printed for four steps, with a pause, on ranks that are warm already."""
    flags = [*printed.partition("pretrain_megatron_gpt.py")[2].split(), *more]
    flags += ["megalith.hardware.accelerator=cpu", "megalith.hardware.devices=2"]
    with patch("megalith.train.preflight.hardware.launch", on_ranks):
        assert train([*flags, "--exit-interval", "2"])["step"] == 2
        assert train(flags)["step"] == 4
    (folder,) = checkpoints.iterdir()
    assert (Run(folder).column("skipped"), list(folder.glob("run_*"))) == ([False] * 4, [])


def test_a_launch_script_trains_and_resumes(bpe_data):
    printed = subprocess.check_output(
        ["bash", FIXTURES / "settings/pretrain_gpt_moe.sh", bpe_data, "64"], text=True
    )
    assert_trains_and_resumes(printed, bpe_data / "checkpoint")


@pytest.mark.slow
def test_the_published_launch_script_trains_and_resumes(bpe_data, tmp_path):
    for path in bpe_data.iterdir():
        name = path.name.replace("corpus", "pile") if "corpus" in path.name else f"gpt2-{path.name}"
        path.rename(tmp_path / name)
    script = shared("seeds/run_pretrain_megatron_gpt.sh").read_text()
    for theirs, ours in {
        "/mnt/pile/": f"{tmp_path}/",
        "/mnt/": f"{tmp_path}/",
        "SEQ_LEN=2048": "SEQ_LEN=8",
        "524288": "16",
        "300000000000": "64",
        "375000000": "16",
        "NUM_LAYERS=12": "NUM_LAYERS=2",
        "HIDDEN_SIZE=768": "HIDDEN_SIZE=16",
        "NUM_ATTN_HEADS=12": "NUM_ATTN_HEADS=2",
        "wget ": "exit 1 # ",
        "eval ${run_cmd}": "",  # It still prints the command.
    }.items():
        assert theirs in script
        script = script.replace(theirs, ours)
    choices = ["pretrain", "gpt2bpe", "0.125B", "2", "topk", "2", "2", "sel", "do", "2"]
    printed = subprocess.check_output(["bash", "-c", script, "script", *choices], cwd=tmp_path, text=True)
    # At the script's own loss scale, so short a run would be all skipped steps.
    more = ("--initial-loss-scale", "64", "--eval-iters", "1")
    printed = printed.replace(" gpt2-", f" {tmp_path}/gpt2-")
    assert_trains_and_resumes(printed, tmp_path / "output_pile/checkpoint", *more)
