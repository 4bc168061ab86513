"""Users' NeMo files and Megatron flags."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megalith.train import TrainError, explain, load_settings, migrate, options_page, train
from megalith.train.config.fields import flatten, native_fields
from megalith.train.dialects.command_line import DIALECTS
from megalith.train.dialects.yaml_file import read_unresolved
from tests.support import FIXTURES, ROOT, hub, megalith, shared
from tests.train.runs import VOCAB, Run, assert_same_run, scores_of

SETTINGS = FIXTURES / "settings"
TINY = "model.num_layers=2 model.hidden_size=16 model.ffn_hidden_size=32 model.num_attention_heads=2"


@pytest.fixture
def nemo(corpus, baseline, tmp_path):
    """Gives one of our NeMo files, or one in another folder, with overrides for data, size and device only."""

    def arguments(name, folder=SETTINGS):
        indexed = (
            f"{TINY} model.encoder_seq_length=24 model.tokenizer.type=BertWordPieceLowerCase "
            f"model.tokenizer.vocab_file={VOCAB} trainer.max_steps=4 model.data.data_prefix=[{corpus}/"
        )
        config, data = "model.language_model.config", "model.data"
        overrides = {
            "megatron_bert": lambda: f"{indexed}sentences]",
            "megatron_gpt": lambda: f"{indexed}documents]",
            "bert_from_preprocessed": lambda: (
                f"{config}.hidden_size=8 {config}.intermediate_size=8 {config}.num_attention_heads=2 "
                f"{config}.num_hidden_layers=1 model.train_ds.data_file={FIXTURES}/hdf5 trainer.max_steps=3"
            ),
            "megatron_t5_finetune": lambda: " ".join(
                [f"model.restore_from_path={baseline('t5').folder} trainer.max_epochs=1"]
                + [
                    f"{data}.{part}_ds.{side}_file_name={corpus}/{file}.{side} "
                    f"{data}.{part}_ds.max_{side}_seq_length=12"
                    for part, file in (("train", "train"), ("validation", "dev"))
                    for side in ("src", "tgt")
                ]
                + [f"{data}.train_ds.global_batch_size=8 {data}.train_ds.micro_batch_size=4"]
            ),
        }[name]()
        where = ("trainer.accelerator=cpu", "trainer.devices=1", f"exp_manager.exp_dir={tmp_path}")
        return [folder / f"{name}.yaml", *overrides.split(), *where]

    return arguments


@pytest.fixture
def flags(corpus, tmp_path):
    return (
        "--num-layers 2 --hidden-size 16 --num-attention-heads 4 --seq-length 24 --max-position-embeddings 24 "
        "--micro-batch-size 4 --global-batch-size 8 --train-iters 3 --lr 0.01 --split 8,1,1 --log-interval 1 "
        f"--tokenizer-type BertWordPieceLowerCase --vocab-file {VOCAB} --data-path {corpus}/documents "
        f"--save {tmp_path}/flags"
    ).split()


def native(arguments):
    return flatten(load_settings(arguments).config.model_dump(mode="json"))


FILES = ("megatron_bert", "bert_from_preprocessed", "megatron_t5_finetune", "megatron_gpt")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("origin", ["ours", pytest.param("published", marks=pytest.mark.slow)])
def test_a_users_file_trains_and_its_migrated_form_trains_identically(nemo, tmp_path, name, origin):
    arguments = nemo(name, SETTINGS if origin == "ours" else shared("seeds"))
    train(arguments)
    original = Run(Path(native(arguments)["run_dir"]))
    assert original.column("grad_norm")[-1] > 0
    assert original.checkpoints
    assert list(original.folder.glob("tensorboard/events*"))
    (tmp_path / "native.yaml").write_text(migrate(arguments))
    train([tmp_path / "native.yaml", f"run_dir={tmp_path}/migrated"])
    assert_same_run(Run(tmp_path / "migrated"), original, scores=scores_of(name))


@pytest.mark.parametrize("name", FILES[:3])
@pytest.mark.slow
def test_a_users_file_trains_on_two_ranks(nemo, name):
    assert train([*nemo(name), "trainer.devices=2"])["grad_norm"] > 0


@pytest.mark.parametrize("origin", ["ours", "published"])
def test_every_key_and_flag_of_users_files_is_explained(origin):
    folder = SETTINGS if origin == "ours" else shared("seeds")
    keys = {key for name in FILES for key in read_unresolved(folder / f"{name}.yaml")}
    (script,) = folder.glob("*.sh")
    flags = set(re.findall(r"(?<=[\s\"])--[a-z0-9-]+(?=[\s\\\"])", script.read_text())) - {"--nnodes"}
    assert len(keys) > 100 and len(flags) > 25
    for key in keys | flags:
        assert "Fate: " in explain(key), key


def test_what_the_bert_files_mean(nemo):
    expected = {
        "optimizer.lr": 2e-4,
        "optimizer.beta2": 0.98,
        "optimizer.decay_all": False,
        "model.norm_position": "pre",
        "model.max_positions": 24,
        "schedule.tail": 900,
        "precision.initial_scale": 2**32,
        "precision.hysteresis": 1,
        "checkpoint.resume": "auto",
    }
    assert expected.items() <= native(nemo("megatron_bert")).items()
    expected = {
        "model.norm_position": "post",
        "model.sentence_head_layers": 0,
        "model.activation": "gelu",
        "optimizer.decay_all": True,
        "validation.every": None,
        "init_from": None,
    }
    assert expected.items() <= native(nemo("bert_from_preprocessed")).items()


NEMO_CASES = [
    (
        "megatron_bert",
        "trainer.devices=[1,3] trainer.max_epochs=1",
        {"hardware.devices": [1, 3], "duration.epochs": None},
    ),
    ("megatron_bert", "trainer.val_check_interval=1", {"validation.every": 1}),
    (
        "megatron_bert",
        "trainer.val_check_interval=0.5",
        {"validation.every": 2},
    ),
    (
        "megatron_bert",
        "trainer.limit_val_batches=0.5",
        {"validation.batches": None, "validation.fraction": 0.5},
    ),
    (
        "megatron_bert",
        "model.data.data_prefix=[.5,a,1.5,b]",
        {"data.prefixes": ["a", "b"], "data.weights": [0.5, 1.5]},
    ),
    (
        "megatron_bert",
        "model.data.splits_string='98,2,0' model.data.skip_warmup=false",
        {"data.split": "98,2,0", "data.warmup": True},
    ),
    (
        "megatron_bert",
        "model.bert_binary_head=false",
        {"model.token_types": 0, "model.sentence_head_layers": 0},
    ),
    (
        "megatron_bert",
        "exp_manager.explicit_log_dir=x +model.attention_dropout=0",
        {"run_dir": "x", "model.attention_dropout": 0},
    ),
    ("megatron_bert", "exp_manager.resume_ignore_no_checkpoint=false", {"checkpoint.resume": "required"}),
    (
        "megatron_bert",
        "~model.optim.sched megalith.optimizer.lr=1",
        {"schedule.kind": "constant", "optimizer.lr": 1},
    ),
    (
        "megatron_bert",
        "model.tokenizer.library=huggingface model.tokenizer.type=gpt2",
        {"tokenizer.model": "gpt2"},
    ),
    ("megatron_gpt", "model.activation=fast-swiglu", {"model.activation": "silu", "model.gated": True}),
    ("megatron_gpt", "model.bias_activation_fusion=false", {"model.activation": "gelu"}),
    (
        "megatron_gpt",
        "model.mcore_gpt=false model.attention_type=multiquery model.position_embedding_type=rope",
        {"model.num_kv_heads": 1, "model.positions": "rotary"},
    ),
    (
        "megatron_gpt",
        "model.resume_from_checkpoint=x model.reset_lr=true",
        {"checkpoint.resume_from": "x", "schedule.restart": True},
    ),
    (
        "bert_from_preprocessed",
        "model.only_mlm_loss=false trainer.accumulate_grad_batches=2",
        {"model.sentence_head_layers": 2, "batch.accumulation": 2},
    ),
    (
        "bert_from_preprocessed",
        "+model.language_model.config.gradient_checkpointing=true",
        {"memory.recompute": "full"},
    ),
    ("megatron_t5_finetune", "model.data.train_ds.add_eos_to_input=true", {"data.validation.add_eos": True}),
    (
        "megatron_t5_finetune",
        "model.attention_dropout=0.3",
        {"model.attention_dropout": 0.3, "model.hidden_size": 16},
    ),
]


@pytest.mark.parametrize(("name", "overrides", "expected"), NEMO_CASES)
def test_nemo_overrides(nemo, name, overrides, expected):
    values = native([*nemo(name), *overrides.split()])
    assert {field: values[field] for field in expected} == expected


def test_a_config_file_wins_over_the_config(nemo, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"hidden_size": 32, "architectures": ["BertForMaskedLM"]}))
    values = native([*nemo("bert_from_preprocessed"), f"model.language_model.config_file={tmp_path}/c.json"])
    assert values["model.hidden_size"] == 32


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("megatron_bert", "model.data.data_prefix=???", r"model.data.data_prefix is still \?\?\?"),
        ("megatron_bert", "model.hiden_size=8", "Did you mean model.hidden_size"),
        (
            "megatron_bert",
            "model.global_batch_size=6",
            r"model.global_batch_size \(6\) must be a multiple of model.micro_batch_size",
        ),
        (
            "megatron_bert",
            "model.optim.lr=-1 trainer.log_every_n_steps=0",
            "(?s)2 problems.*model.optim.lr.*trainer.log_every",
        ),
        ("megatron_bert", "trainer.accumulate_grad_batches=2", "trainer.accumulate_grad_batches must be 1"),
        ("megatron_bert", "trainer.precision=8", "use one of 32"),
        (
            "megatron_gpt",
            "model.fp8=true trainer.precision=16",
            "model.fp8 needs trainer.precision to be bf16",
        ),
        ("megatron_t5_finetune", "model.restore_from_path=null", "set model.restore_from_path"),
        (
            "megatron_t5_finetune",
            "model.data.validation_ds.write_predictions_to_file=true",
            "output_file_path_prefix",
        ),
    ],
)
def test_nemo_mistakes_are_named_in_nemos_words(nemo, name, overrides, expected):
    with pytest.raises(TrainError, match=expected):
        train([*nemo(name), *overrides.split()])


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_asking_for_a_gpu_that_is_not_there(nemo):
    with pytest.raises(TrainError, match=r"add trainer\.accelerator=cpu"):
        train([*nemo("megatron_bert"), "trainer.accelerator=gpu"])
    assert (
        train([*nemo("bert_from_preprocessed"), "trainer.accelerator=gpu", "trainer.devices=0"])["step"] == 3
    )


def test_settings_that_do_not_suit_googles_t5_get_their_fix(nemo):
    wrong = (
        f"model.restore_from_path={hub('google-t5/t5-small')}",
        "model.data.train_ds.global_batch_size=64",
    )
    result = megalith("train", *nemo("megatron_t5_finetune"), *wrong)
    assert "Add model.data.train_ds.add_eos_to_input=True" in result.stderr


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--lr 0.5 --lr=0.25", {"optimizer.lr": 0.25, "schedule.kind": "linear"}),
        ("--bf16 megalith.hardware.devices=2", {"precision.half_weights": True, "hardware.devices": 2}),
        ("--swiglu --hidden-size 768", {"model.ffn_size": 2048, "model.gated": True}),
        ("--group-query-attention --num-query-groups 2", {"model.num_kv_heads": 2}),
        ("--use-expert-residual-network --router-type topk", {"model.moe": None}),
        ("--num-experts 2 --use-expert-residual-network", {"model.moe.residual_network": True}),
        ("--data-path 1 a 3 b --split 98, 2, 0", {"data.weights": [1, 3], "data.split": "98,2,0"}),
        ("--rampup-batch-size 4 4 100", {"batch.ramp": [4, 4, 100]}),
        (
            "--profile --profile-step-end 15 --profile-ranks 0 1",
            {"log.profile_steps": [11, 15], "log.profile_ranks": [0, 1]},
        ),
        ("--attention-backend unfused", {"hardware.attention": "math"}),
        ("--save x --load x", {"checkpoint.resume": "auto", "checkpoint.resume_from": None}),
        ("--save x --load absent", {"checkpoint.resume": "auto", "checkpoint.resume_from": None}),
        ("--save x --load y --exit-on-missing-checkpoint", {"checkpoint.resume_from": "y"}),
        ("--lr-decay-style WSD --lr-wsd-decay-iters 2", {"schedule.kind": "wsd", "schedule.wsd_length": 2}),
    ],
)
def test_flags(flags, more, expected):
    values = native(["--local-rank=0", *flags, *more.split()])
    assert {field: values[field] for field in expected} == expected


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--hiden-size 8", "Did you mean --hidden-size"),
        ("--lr", "--lr takes one value"),
        ("--fp16 true", "--fp16 takes no value"),
        ("--fp16 --bf16", "keep one"),
        ("--lr-warmup-samples 5", "goes with --train-samples"),
        ("--num-layers two", "--num-layers cannot be 'two'"),
        ("--finetune", "needs --load"),
        ("--moe-linear-layer-type lsoftmax", "use standard"),
    ],
)
def test_flag_mistakes(flags, more, expected):
    with pytest.raises(TrainError, match=expected):
        load_settings([*flags, *more.split()])


def test_finetune_takes_the_weights_and_starts_at_step_one(flags, tmp_path):
    train(flags)
    train([*flags, "--load", tmp_path / "flags", "--finetune", "--save", tmp_path / "tuned"])
    first, tuned = Run(tmp_path / "flags"), Run(tmp_path / "tuned")
    assert tuned.steps_with("loss") == [1, 2, 3]
    assert tuned.column("loss")[0] < first.column("loss")[0]


@pytest.mark.slow
def test_torchs_launcher_starts_the_example_entry(flags, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.launch", "--standalone", "--nproc_per_node", "2"]
    entry = [ROOT / "examples" / "pretrain_megatron_gpt.py", *flags, "megalith.hardware.accelerator=cpu"]
    result = subprocess.run([*launcher, *entry], capture_output=True, text=True, timeout=200, check=True)
    assert json.loads(result.stdout)["step"] == 3
    assert result.stderr.count("on 2 CPU ranks") == 1


def test_the_table_names_real_fields_and_gives_reasons():
    for dialect in DIALECTS:
        assert set(dialect.defaults) <= set(native_fields())
        assert len({option.key for option in dialect.options}) == len(dialect.options)
        for option in dialect.options:
            assert set(option.fields) <= set(native_fields()), option.key
            assert option.fields or option.note, option.key
    assert all(field.description for field in native_fields().values())


def test_errors_take_every_native_field_and_no_command_for_a_key():
    message = " ".join(f"`{name}`" for name in [*native_fields(), "nvidia-smi", "check", "tokenizers.json"])
    assert TrainError(message).keys == list(native_fields())


def test_the_options_page_is_current():
    assert (ROOT / "docs" / "options.md").read_text() == options_page(), (
        "run: megalith explain --all > docs/options.md"
    )


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("reset_lr", "schedule.restart"),
        ("model.rampup_batch_size", "--rampup-batch-size"),
        ("--clip-grad", "trainer.gradient_clip_val"),
        ("optimizer.lr", "model.optim.lr"),
        ("make_vocab_size_divisible_by", "no effect here"),
        ("fp4-format", "refused unless false"),
    ],
)
def test_explain(key, expected):
    assert expected in megalith("explain", key).stdout


def test_explain_suggests_near_misses():
    result = megalith("explain", "rampup_batchsize")
    assert result.exit_code == 2
    assert "model.rampup_batch_size" in result.stderr


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_load_and_have_the_size_in_their_name(path, tmp_path):
    from megalith.models import build_model

    if "init_from" in path.read_text():
        hub("google-t5/t5-small")
    (tmp_path / "filled.yaml").write_text(path.read_text().replace("???", "x"))
    model = load_settings([tmp_path / "filled.yaml"]).config.model
    size = sum(
        p.numel()
        for p in build_model(model.model_copy(update={"vocab_size": 50257}), device="meta").parameters()
    )
    claimed = re.fullmatch(r"gpt-([\d.]+)b", path.stem)
    assert size == pytest.approx(float(claimed[1]) * 1e9, rel=0.03) if claimed else size > 0
