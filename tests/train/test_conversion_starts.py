"""Runs that start from NeMo's and Megatron-LM's files."""

import logging
import string

import pytest
import torch
from safetensors.torch import load_file

from megalith.indexed_data import IndexedDatasetWriter
from megalith.models import read_weights
from megalith.train import TrainError, convert, train
from tests.models import nemo
from tests.support import FIXTURES
from tests.train.runs import Run

# With the sentinels, fewer than the fixtures' 32 rows.
VOCABULARY = "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase[:21]])
ON_CPU = [
    "trainer.accelerator=cpu",
    "trainer.devices=1",
    "trainer.precision=32",
    "+exp_manager.create_tensorboard_logger=false",
]


def assert_same_weights(actual, source, rows=None):
    expected = {
        name: tensor[:rows] if name in ("embedding.weight", "token_head.bias") else tensor
        for name, tensor in read_weights(source).items()
    }
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("container", ["nemo", "ckpt"])
def test_the_t5_seed_file_fine_tunes_from_nemos_files(tmp_path, caplog, container):
    tokenizer = {"library": "megatron", "type": "BertWordPieceCase", "num_sentinel_tokens": 3}
    if container == "nemo":
        packed = f"{'0f' * 16}_vocab.txt"
        files, tokenizer["vocab_file"] = {packed: VOCABULARY.encode()}, f"nemo:{packed}"
        source = nemo.write_nemo(tmp_path, "t5", 2, 2, files=files, tokenizer=tokenizer)
        start = [f"model.restore_from_path={source}"]
    else:
        tokenizer["vocab_file"] = str(tmp_path / "vocab.txt")
        (tmp_path / "vocab.txt").write_text(VOCABULARY)
        source = nemo.write_lightning(tmp_path, "t5", 2, tokenizer=tokenizer)
        given = {
            "checkpoint_dir": source.parent,
            "checkpoint_name": source.name,
            "hparams_file": tmp_path / "t5.yaml",
        }
        (tmp_path / "hparams.yaml").rename(given["hparams_file"])
        start = [f"model.pretrained_checkpoint.{key}='{value}'" for key, value in given.items()]
    (tmp_path / "pairs").write_text("a b c\nd e\nf\ng h i\n")
    data = [
        f"model.data.{part}_ds.{setting}"
        for part in ("train", "validation")
        for side in ("src", "tgt")
        for setting in (f"{side}_file_name={tmp_path}/pairs", f"max_{side}_seq_length=8")
    ]
    data += ["model.data.train_ds.global_batch_size=2", "model.data.train_ds.micro_batch_size=2"]
    where = [f"exp_manager.explicit_log_dir={tmp_path}/run", "trainer.max_epochs=1", "model.optim.lr=0"]
    with caplog.at_level(logging.INFO):
        train([FIXTURES / "settings/megatron_t5_finetune.yaml", *start, *data, *where, *ON_CPU])
    assert "3 rows of vocabulary padding, optimizer state" in caplog.text
    assert_same_weights(Run(tmp_path / "run").weights, nemo.write_nemo(tmp_path, "t5"), rows=29)


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "vocab.txt").write_text(VOCABULARY)
    with IndexedDatasetWriter(tmp_path / "data", vocab_size=26) as writer:
        for first in range(20):
            writer.add_document([[(first + i) % 26 for i in range(12)]])
    return (
        "--num-layers 2 --hidden-size 16 --ffn-hidden-size 32 --num-attention-heads 4 --seq-length 8 "
        "--max-position-embeddings 8 --micro-batch-size 2 --train-iters 2 --lr 0 --split 1,0,0 --log-interval 1 "
        f"--tokenizer-type BertWordPieceLowerCase --vocab-file {tmp_path}/vocab.txt --data-path {tmp_path}/data "
        "megalith.hardware.accelerator=cpu megalith.log.tensorboard=false"
    ).split()


def test_a_script_that_loads_from_and_saves_to_an_old_folder_goes_on_inside_it(flags, tmp_path):
    old = nemo.write_megatron(tmp_path / "old", "gpt", 2, 2)
    before = {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}
    command = [*flags, "--load", old, "--save", old, "--exit-interval", "1"]
    assert [train(command)["step"] for _ in range(2)] == [1, 2]
    assert_same_weights(Run(old / "megalith").weights, old, rows=26)
    assert {path: path.read_bytes() for path in before} == before


def test_flags_that_do_not_describe_the_checkpoint_are_named(flags, tmp_path):
    old = nemo.write_megatron(tmp_path / "old", "gpt")
    with pytest.raises(ValueError, match=r"missing: decoder.blocks.2"):
        train([*flags, "--load", old, "--save", tmp_path / "new", "--num-layers", "3"])
    with pytest.raises(TrainError, match="never written over"):
        train([*flags, "--save", old])


def test_resuming_from_an_old_checkpoint_says_how_to_start_from_it(flags, tmp_path):
    old = nemo.write_lightning(tmp_path, "gpt", 2)
    with pytest.raises(TrainError, match="optimizer state and data position cannot be taken over"):
        train([*flags, "--save", tmp_path / "new", f"megalith.checkpoint.resume_from='{old}'"])


@pytest.mark.parametrize("container", ["encoder", "nemo"])
def test_lm_checkpoint_starts_bert_and_says_what_it_lacks(baseline, tmp_path, caplog, container):
    earlier = baseline("hdf5", "model.norm_position=post", "model.activation=gelu", "duration.steps=1")
    source = tmp_path / ("bert.pt" if container == "encoder" else "bert.nemo")
    if container == "nemo":
        convert(earlier.folder, source)
    else:
        convert(earlier.folder, tmp_path / "hf", to="hf")
        state = load_file(tmp_path / "hf" / "model.safetensors")
        torch.save(
            {key.removeprefix("bert."): state[key] for key in state if key.startswith("bert.")}, source
        )
    sizes = "hidden_size=16 intermediate_size=64 num_attention_heads=4 num_hidden_layers=2 max_position_embeddings=48"
    train(
        [
            FIXTURES / "settings/bert_from_preprocessed.yaml",
            *(f"model.language_model.config.{size}" for size in sizes.split()),
            f"model.language_model.lm_checkpoint={source}",
            f"model.train_ds.data_file={FIXTURES}/hdf5",
            f"model.nemo_path={tmp_path}/out.nemo",
            f"exp_manager.exp_dir={tmp_path}",
            *["model.optim.lr=0", "model.train_ds.num_workers=0", "trainer.max_steps=1"],
            *(setting.removeprefix("+") for setting in ON_CPU),
        ]
    )
    weights = read_weights(tmp_path / "out.nemo")
    before = {name.replace("sentence_head.layers.0", "pooler"): one for name, one in earlier.weights.items()}
    fresh = {name for name in weights if not weights[name].equal(before[name])}
    assert fresh == {name for name in weights if name.startswith("token_head") and container == "encoder"}
    assert ("start at random: token_head" in caplog.text) == (container == "encoder")
    assert "num_attention_heads" not in caplog.text
