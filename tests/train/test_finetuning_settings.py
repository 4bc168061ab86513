"""NeMo's fine-tuning files and Megatron's tasks/main.py."""

import json

import pytest
import yaml

from megalith.models import load_model
from megalith.train import TrainError, check, load_settings, plan, train
from tests.train.runs import VOCAB
from tests.train.test_dialects import native
from tests.train.test_upstream_settings import command_of

ON_A_CPU = ["trainer.accelerator=cpu", "trainer.devices=1", "trainer.precision=32", "trainer.max_steps=2"]
WORDS = ["the", "a", "of", "and"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mnli = [
        "\t".join([*"abcdefgh", word, "the end", "x", label])
        for word, label in zip(
            ["first", *WORDS],
            ["gold_label", "neutral", "entailment", "contradiction", "neutral"],
            strict=True,
        )
    ]
    texts = {
        **dict.fromkeys(("train.tsv", "dev_matched.tsv", "dev_mismatched.tsv"), mnli),
        "texts.tsv": [f"{word} end\t{n % 2}" for n, word in enumerate(WORDS)],
        "names.txt": ["bad", "good"],
        "words.txt": [f"{word} end" for word in WORDS],
        "tags.txt": ["O B-X", "B-X O"] * 2,
        "rows.jsonl": [json.dumps({"input": word, "output": "the end"}) for word in WORDS],
        "qa.jsonl": [
            json.dumps({"question": word, "context": "of the end", "answer": "end"}) for word in WORDS
        ],
    }
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize("name", ["megatron_t5_glue.yaml", pytest.param("047", marks=pytest.mark.slow)])
def test_t5_on_glue(name, baseline):
    sets = [
        f"model.data.{part}_ds.{key}"
        for part in ("train", "validation")
        for key in ("file_path=train.tsv", "max_seq_length=32", "global_batch_size=2", "micro_batch_size=2")
    ]
    command = [*command_of(name), *ON_A_CPU, *sets, f"model.restore_from_path={baseline('t5').folder}"]
    command.append("+model.model_parallel_size=1")  # As the Launcher's files have it.
    command.append("megalith.data.train.max_target_length=16")
    values = native(command)
    assert (values["data.source_template"], values["data.train.add_eos"]) == (
        "mnli hypothesis: {8} premise: {9}",
        False,
    )
    assert "validation_exact_string_match" in train(command)
    scores = native(
        [*command, "model.data.train_ds.task_name=sts-b", "model.data.validation_ds.task_name=sts-b"]
    )
    assert scores["data.target_template"] == "{-1:.1f}"
    with pytest.raises(TrainError, match="one task"):
        load_settings([*command, "model.data.validation_ds.task_name=rte"])


@pytest.mark.parametrize(
    ("name", "is_lora"),
    [
        ("megatron_gpt_finetune.yaml", False),
        ("megatron_gpt_finetune.yaml", True),
        pytest.param("048", False, marks=pytest.mark.slow),
        pytest.param("049", True, marks=pytest.mark.slow),
    ],
)
def test_gpt_tuning(name, is_lora, baseline):
    sets = [f"model.data.{part}_ds.file_names=[rows.jsonl]" for part in ("train", "validation", "test")]
    command = [*command_of(name), *ON_A_CPU, *sets, f"model.restore_from_path={baseline('gpt').folder}"]
    command += ["model.global_batch_size=2", "model.micro_batch_size=2", "model.data.train_ds.num_workers=0"]
    if is_lora:
        with pytest.raises(TrainError, match=r"add model.peft.peft_scheme=lora"):
            load_settings(command)
        command += ["model.peft.peft_scheme=lora", "+model.test_ds.file_names=[absent.jsonl]"]
    elif not name.isdigit():
        command += ["model.peft.peft_scheme=none", "model.answer_only_loss=false"]
    config = load_settings(command).config
    assert (config.checkpoint.mode, config.data.answers_only) == ("min", is_lora)
    assert config.data.max_length == config.model.max_positions
    if is_lora:
        assert (config.lora.rank, config.lora.scale, config.lora.targets) == (32, 1, ["attention_qkv"])
    assert train(command)["val_loss"] > 0


@pytest.mark.parametrize(
    ("model", "kind", "labels", "pooler"),
    [
        (
            {
                "task_name": "mnli",
                "dataset": {"data_dir": "."},
                "train_ds": {"ds_item": "train.tsv"},
                "validation_ds": {"ds_item": "dev.tsv"},
            },
            "classification",
            ("contradiction", "entailment", "neutral"),
            "relu",
        ),
        (
            {
                "dataset": {"num_classes": 2},
                "class_labels": {"class_labels_file": "names.txt"},
                "classifier_head": {"num_output_layers": 1},
                "train_ds": {"file_path": "texts.tsv"},
                "test_ds": {"file_path": None, "batch_size": 3},
            },
            "classification",
            ("bad", "good"),
            None,
        ),
        (
            {
                "dataset": {"ignore_extra_tokens": False, "ignore_start_end": False},
                "label_ids": {"B-X": 1, "O": 0},
                "head": {"num_fc_layers": 2},
                "train_ds": {"text_file": "words.txt", "labels_file": "tags.txt"},
            },
            "tagging",
            ("O", "B-X"),
            "relu",
        ),
        (
            {"dataset": {"doc_stride": 4, "max_query_length": 4}, "train_ds": {"file": "qa.jsonl"}},
            "spans",
            (),
            None,
        ),
    ],
)
def test_nemos_heads(model, kind, labels, pooler, baseline, tmp_path):
    model = model | {
        "language_model": {"pretrained_model_name": str(baseline("bert").folder)},
        "optim": {"name": "adam", "lr": 1e-3, "weight_decay": 0.01},
        "train_ds": model["train_ds"] | {"batch_size": 2},
    }
    (tmp_path / "job.yaml").write_text(
        yaml.safe_dump({"trainer": {"devices": 1, "max_steps": 1}, "model": model})
    )
    train(["job.yaml"])
    head = load_model(tmp_path / "nemo_experiments/default/model").config.head
    assert (head.kind, head.labels, head.pooler) == (kind, labels, pooler)


def test_megatrons_tasks(baseline):
    flags = (
        f"tasks/main.py --pretrained-checkpoint {baseline('bert').folder} --vocab-file {VOCAB} --train-data train.tsv "
        "--valid-data dev_matched.tsv dev_mismatched.tsv --epochs 2 --micro-batch-size 3 --seq-length 16 --lr 5e-5 "
        "--lr-decay-style linear --lr-warmup-fraction 0.065 --eval-interval 100 --eval-iters 50 --task"
    ).split()
    result = train([*flags, "MNLI"])
    assert result["step"] == 2 and "validation_accuracy" in result
    assert not load_settings([*flags, "QQP", "--keep-last"]).config.data.drop_last
    with pytest.raises(TrainError, match=r"megalith test .* --window 16 --stride 32"):
        load_settings([*flags, "WIKITEXT103"])


def test_a_short_command_shares_its_batch_among_the_devices_that_are_found(baseline, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"input": "a", "output": "b"}\n' * 12)
    short = [
        f"init_from={baseline('gpt').folder}",
        "data.kind=chat",
        f"data.train.files={tmp_path}/rows.jsonl",
    ]
    short += ["data.prompt_template={input}'s {output}", f"run_dir={tmp_path}/run"]
    for gpus, more, sizes in (
        (1, "", "4 samples: 4 a"),
        (2, "", "4 samples: 2 a"),
        (2, "batch.global_size=6", "6 samples: 3 a"),
        (2, "batch.micro_size=4", "8 samples: 4 a"),
    ):
        assert f"{sizes} micro-batch" in check([*short, *more.split()], gpus=gpus)
    assert "4 samples of" in plan(short, gpus=2)
