"""Public launch scripts and configs load with the meaning that they have upstream."""

import shlex

import pytest

from megalith.indexed_data import IndexedDatasetWriter
from megalith.models import build_model
from megalith.train import TrainError, check, load_settings, train
from megalith.train.optim.schedule import learning_rate
from megalith.train.preflight.timeline import BatchSizes
from tests.support import golden, shared
from tests.train.runs import VOCAB, Run, assert_same_run
from tests.train.test_dialects import SETTINGS, flags, native, nemo  # noqa: F401

REFUSED = {
    **dict.fromkeys(("014", "016", "018", "019", "020", "030"), "a fork's own"),
    **dict.fromkeys(("025", "027"), "DeepSpeed"),
    **dict.fromkeys(("056", "057"), "tpu"),
}
FINE_TUNING = ("045", "046", "047", "048", "049")


def public(number):
    """Returns the command line of a published file."""
    (path,) = (one for one in shared("settings").glob(f"{number}*") if one.suffix != ".overrides")
    if path.suffix == ".yaml":
        return [path, *path.with_suffix(".overrides").read_text().split()]
    return read_flags(path)


def read_flags(path):
    """Returns the program that a file's first line names, and the flags that follow."""
    text = path.read_text()
    return [text.splitlines()[0].split()[-1], *shlex.split(text, comments=True)]


def command_of(name):
    """Returns the command line of one of our files, or of the published file with this number."""
    if name.isdigit():
        return public(name)
    return [SETTINGS / name] if name.endswith(".yaml") else read_flags(SETTINGS / name)


def test_each_public_file_loads_as_its_family_or_is_refused_for_a_true_reason(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for row in shared("settings/index.tsv").read_text().splitlines()[1:]:
        if (number := row[:3]) in REFUSED:
            with pytest.raises(TrainError, match=REFUSED[number]):
                load_settings(public(number))
        elif number not in FINE_TUNING:
            family = next((name for name in ("bert", "t5") if f"-{name}" in row.split()[0]), "gpt")
            assert load_settings(public(number)).config.model.family == family, number


@pytest.mark.parametrize("number", ["002", "004", "005", "006", "009", "012", "023"])
def test_shapes_parameters_and_rates_are_what_megatrons_code_computes(number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected, config = golden("megatron_scripts.json")[number], load_settings(public(number)).config
    model = config.model.model_copy(update={"vocab_size": expected["vocabulary"]})
    shapes = [
        model.num_layers,
        model.hidden_size,
        model.ffn_width,
        model.num_heads,
        model.kv_heads,
        model.head_width,
    ]
    assert shapes == expected["shapes"]
    if "parameters" in expected:
        assert (
            sum(p.numel() for p in build_model(model, device="meta").parameters()) == expected["parameters"]
        )
    sizes, schedule = BatchSizes.of(config.batch, 1), config.schedule
    for step, rate in expected["rates"]:
        elapsed = sizes.walk(0, 0, step, None)[1] if schedule.unit == "samples" and step else step
        length = config.duration.samples or config.duration.steps
        assert learning_rate(schedule, config.optimizer.lr, length, elapsed) == pytest.approx(
            rate, rel=1e-9
        ), step


SMALL_FLAGS = (
    "--num-layers 2 --hidden-size 16 --ffn-hidden-size 32 --num-attention-heads 4 --kv-channels 4 --seq-length 24 "
    "--encoder-seq-length 24 --decoder-seq-length 16 --micro-batch-size 2 --global-batch-size 4 --train-iters 2 "
    f"--eval-iters 1 --split 8,1,1 --tokenizer-type BertWordPieceLowerCase --vocab-file {VOCAB} --num-query-groups 2 "
    "--pipeline-model-parallel-size 1 --expert-model-parallel-size 1 megalith.precision.dtype=fp32"
)
SMALL_YAML = (
    "trainer.accelerator=cpu trainer.devices=1 trainer.num_nodes=1 trainer.precision=32 trainer.max_steps=2 "
    "trainer.limit_val_batches=1 trainer.limit_test_batches=0 model.micro_batch_size=2 model.global_batch_size=4 "
    "model.tensor_model_parallel_size=1 model.data.seq_length=24 model.data.splits_string=8,1,1 "
    "model.data.num_workers=0 "
    f"megalith.tokenizer.source={VOCAB}"
)


SENTENCES, DOCUMENTS = "--data-path {}/sentences", "--data-path {}/documents"
BY_SPLIT = "model.data.data_prefix={{train:[{0}/documents],validation:[1,{0}/other,2,{0}/sentences]}}"
T5_DATA = "model.data.data_prefix=[{}/sentences] model.data.seq_length_dec=16"
IN_DATA_DIR = "training.model.data.data_prefix=[${{data_dir}}/sentences] data_dir={}"
PUBLISHED = {
    "005": SENTENCES,
    "006": SENTENCES,
    "012": DOCUMENTS,
    "043": BY_SPLIT,
    "044": T5_DATA,
    "052": IN_DATA_DIR,
}


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("pretrain_bert.flags", SENTENCES),
        ("pretrain_t5.flags", SENTENCES),
        ("pretrain_gpt_experts.flags", DOCUMENTS),
        ("megatron_t5.yaml", T5_DATA),
        ("launcher_falcon.yaml", BY_SPLIT),
        ("launcher_falcon.yaml", IN_DATA_DIR),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in PUBLISHED.items()),
    ],
)
def test_one_of_each_kind_trains_once_it_is_shrunk(name, more, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = SMALL_FLAGS.split()
    if not more.startswith("--"):
        stacks = ("model.encoder", "model.decoder") if more == T5_DATA else ("model",)
        sizes = ("num_layers=1", "hidden_size=16", "ffn_hidden_size=32", "num_attention_heads=4")
        small = [*SMALL_YAML.split(), *(f"{stack}.{size}" for stack in stacks for size in sizes)]
    if more == T5_DATA:
        small[small.index(f"megalith.tokenizer.source={VOCAB}")] = f"model.tokenizer.vocab_file={VOCAB}"
    result = train([*command_of(name), *small, *more.format(corpus).split()])
    assert result["step"] == 2 and result["grad_norm"] > 0 and result["val_loss"] > 0


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--num-experts 4", {"model.moe.every": 1, "model.moe.top_k": 2, "model.moe.balance_weight": 0}),
        (
            "--num-experts 4 --router-type topk",
            {"model.moe.every": 2, "model.moe.top_k": 1, "model.moe.balance_weight": 0.01},
        ),
        ("--num-experts 4 --num-layers 4 --moe-layer-freq 2", {"model.moe.layers": [0, 2]}),
        ("--num-experts 4 --num-layers 3 --moe-layer-freq ([0]*1+[1]*2)", {"model.moe.layers": [1, 2]}),
        (
            "--num-experts 0 --moe-router-topk 3 --fp8-margin 0 --mtp-num-layers 0 --manual-gc",
            {"model.moe": None},
        ),
        (
            "--num-experts 4 --moe-router-score-function sigmoid --moe-router-enable-expert-bias",
            {"model.moe.scores": "sigmoid", "model.moe.bias_rate": 1e-3},
        ),
        ("--disable-bias-linear", {"model.activation": "gelu"}),
        ("--split 98 2 0", {"data.split": "98,2,0"}),
        ("--no-position-embedding", {"model.positions": "none"}),
        (
            "--no-position-embedding --position-embedding-type rope --use-rope-scaling",
            {"model.rotary_scaling.factor": 8},
        ),
        (
            "--position-embedding-type yarn --rotary-scaling-factor 4",
            {"model.rotary_scaling.original_positions": 4096},
        ),
        ("--rotary-base 5 --window-size 7,0", {"model.rotary_base": 10000, "model.window": 8}),
        ("--apply-residual-connection-post-layernorm", {"model.norm_position": "stream"}),
        (
            "--activations-checkpoint-method block --activations-checkpoint-num-layers 2",
            {"memory.recompute": "full", "memory.recompute_layers": 2},
        ),
        (
            "--optimizer muon",
            {"optimizer.momentum": 0.9, "optimizer.nesterov": False, "optimizer.scale": "spectral"},
        ),
        (
            "--use-rotary-position-embeddings --decoupled-lr 0.1 --min-lr 0.001",
            {"optimizer.roles.head.lr": 0.1, "optimizer.roles.head.min_lr": 0.001},
        ),
        ("--train-iters 10 --lr-warmup-fraction 0.25", {"schedule.warmup": 2.5}),
    ],
)
def test_what_flags_mean(flags, more, expected):  # noqa: F811
    values = native([*flags, *more.split()])
    assert {field: values[field] for field in expected} == expected


@pytest.mark.parametrize(
    ("name", "overrides", "expected", "unread"),
    [
        (
            "gpt",
            "model.num_moe_experts=4",
            {"model.moe.every": 1, "model.moe.top_k": 2, "model.moe.balance_weight": 0},
            "",
        ),
        (
            "gpt",
            "model.attention_type=multiquery model.ffn_dropout=0.5 model.normalize_attention_scores=false",
            {"model.num_kv_heads": None, "model.ffn_dropout": 0, "model.scale_attention": True},
            "model.attention_type model.ffn_dropout model.normalize_attention_scores",
        ),
        (
            "gpt",
            "model.mcore_gpt=false model.normalize_attention_scores=false model.apply_query_key_layer_scaling=true",
            {"model.scale_attention": False, "model.scale_by_layer": True},
            "",
        ),
        (
            "gpt",
            "model.tokenizer.library=sentencepiece model.tokenizer.model=x model.tokenizer.sentencepiece_legacy=false",
            {"tokenizer.type": "GPTSentencePieceTokenizer", "tokenizer.vocab_file": None},
            "model.tokenizer.vocab_file",
        ),
        (
            "gpt",
            "model.normalization=layernorm1p model.do_layer_norm_weight_decay=true",
            {"optimizer.centred_norms": True},
            "",
        ),
        (
            "gpt",
            "trainer.max_time=1:02:30:00 model.micro_batch_size=${divide_ceil:7,2}",
            {"duration.pause_after_minutes": 1590, "batch.micro_size": 4},
            "",
        ),
        (
            "gpt",
            "model.optim.name=lamb ~model.optim.weight_decay",
            {"optimizer.kind": "lamb", "optimizer.weight_decay": 0.01},
            "",
        ),
        (
            "bert",
            "+model.activation=swiglu +model.normalization=rmsnorm",
            {"model.gated": False, "model.norm": "layernorm"},
            "model.activation model.normalization",
        ),
        (
            "bert",
            "model.optim.sched.name=InverseSquareRootAnnealing",
            {"schedule.min_lr": 0},
            "model.optim.sched.min_lr",
        ),
        ("t5_finetune", "~model.data.train_ds.add_bos_to_input", {"data.train.add_bos": True}, ""),
    ],
)
def test_what_nemos_keys_mean(nemo, name, overrides, expected, unread):  # noqa: F811
    arguments = [*nemo(f"megatron_{name}"), *overrides.split()]
    values = native(arguments)
    assert {field: values[field] for field in expected} == expected
    assert set(unread.split()) <= load_settings(arguments).without_effect.keys()


def test_flags_that_look_like_another_programs_name_it(flags, corpus):  # noqa: F811
    for more, script in (
        (["--data-path", corpus / "sentences"], "bert"),
        (["--mask-prob", "0.2"], "bert"),
        (["--decoder-seq-length", "8"], "t5"),
    ):
        with pytest.raises(TrainError, match=f"Put pretrain_{script}.py before"):
            load_settings(["main.py", *flags, *more])
        assert load_settings(["some/pretrain_gpt.py", *flags, *more]).config.model.family == "gpt"
    with pytest.raises(
        TrainError, match=r"(?s)4 problems.*--lr takes.*--lf-gate, --causal-lm: .*fork's.*FP4.*--seed"
    ):
        load_settings([*flags, "--lf-gate", "--causal-lm", "--fp4-format", "e2m1", "--seed", "-1", "--lr"])


def test_hydras_files_and_the_keys_that_only_an_outer_file_has(nemo, tmp_path):  # noqa: F811
    base, *overrides = nemo("megatron_gpt")
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/base.yaml").write_text(base.read_text())
    (tmp_path / "conf/own.yaml").write_text("defaults: [base, _self_]\nmodel:\n  seed: ${outer.seed}\n")
    command = [tmp_path / "megatron_gpt_pretraining.py", "--config-name=own", *overrides]
    with pytest.raises(TrainError, match=r"model.seed .* add \+outer.seed=VALUE"):
        load_settings(command)
    assert native([*command, "+outer.seed=7"]) == native([base, *overrides, "model.seed=7"])


def test_mock_data_needs_no_file(tmp_path):
    sizes = SMALL_FLAGS.partition("--tokenizer-type")[0].replace("--decoder-seq-length 16", "").split()
    more = f"--mock-data --vocab-size 50 --max-position-embeddings 24 --lr 0.01 --data-cache-path {tmp_path}"
    assert train([*sizes, *more.split(), "--save", tmp_path / "run"])["val_loss"] < 4
    assert len(Run(tmp_path / "run").weights["embedding.weight"]) == 51


def test_each_part_may_have_its_own_datasets(configs, corpus, run):
    apart = ("data.split=1,0,0", f"data.validation_prefixes={corpus}/other")
    table = [line.split() for line in check([configs["gpt"], *apart]).splitlines() if str(corpus) in line]
    assert [(row[0], row[1].rpartition("/")[2], row[2]) for row in table] == [
        ("training", "documents", "120"),
        ("validation", "other", "60"),
    ]
    with pytest.raises(TrainError, match="weight of 0"):
        run("gpt", apart[1])


def test_a_resume_may_leave_the_optimizer_or_keep_the_schedule(run, baseline):
    first = ("schedule.warmup=3", "duration.pause_every=2")
    for name in ("fresh", "kept"):
        run("gpt", *first, name=name)
    rates = run("gpt", *first, "checkpoint.load_optimizer=false", name="fresh").column("lr")
    assert rates == pytest.approx([0.0025, 0.005] * 2)
    kept = run("gpt", "optimizer.lr=1", "checkpoint.load_schedule=true", name="kept")
    assert_same_run(kept, baseline("gpt", first[0]))


def test_centred_norms_decay_toward_one(run):
    decay = (
        "optimizer.decay_all=true",
        "optimizer.weight_decay=50",
        "optimizer.epsilon=1e9",
        "duration.steps=1",
    )
    scales = (
        run("gpt", *decay, f"optimizer.centred_norms={on}").weights["decoder.norm.weight"]
        for on in (True, False)
    )
    assert [scale.mean().item() for scale in scales] == pytest.approx([1, 0.5])


def test_masks_may_ignore_words(run, tmp_path):
    tokens = VOCAB.read_text().split()
    word = [
        tokens.index("the"),
        *[number for number, token in enumerate(tokens) if token.startswith("##")][:2],
    ]
    with IndexedDatasetWriter(tmp_path / "pieces", vocab_size=len(tokens)) as writer:
        for _ in range(60):
            writer.add_document([word * 3] * 3)
    settings = (f"data.prefixes={tmp_path}/pieces", "duration.steps=1", "data.trust_tokenizer=true")
    whole, apart = (run("bert", *settings, f"data.whole_words={on}").column("loss") for on in (True, False))
    assert whole != apart


def test_batch_stages(run):
    assert run("gpt", "batch.stages=[[0,4],[6,12],[20,8]]").column("consumed_samples") == [4, 8, 20, 28]
