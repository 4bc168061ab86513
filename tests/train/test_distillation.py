"""Distillation, and the frozen models under it: against plain formulas on transformers' logits, and across layouts."""

import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from megalith.train import (
    Evaluation,
    FrozenModel,
    ModelSpec,
    Objective,
    Predictor,
    Prepared,
    PretrainedSpec,
    Rows,
    Task,
    TrainError,
    TransformerSpec,
    check,
    convert,
    evaluate,
    load_settings,
    train,
)
from megalith.train.checkpoint.tensors import read_checkpoint_weights
from megalith.train.preflight.job import prepare_job
from tests.ranks import on_ranks
from tests.tokenize.test_chat import TURNS, write_folder
from tests.train.labelled import SHORT, WORDS, settings, tune, write_lines, write_sets, write_table
from tests.train.runs import CALM_ADAM, DROPOUT, VOCAB, Run, assert_same_run, layout, scores_of

slow = pytest.mark.slow
WEIGHT, TEMPERATURE = 0.3, 3
TAUGHT = (f"teacher.weight={WEIGHT}", f"teacher.temperature={TEMPERATURE}")
LARGER = (
    "model.num_layers=4",
    "model.hidden_size=32",
    "seed=7",
    "duration.steps=2",
    "checkpoint.enabled=false",
)
ONE_STEP = ("duration.steps=1", "optimizer.clip=0", "checkpoint.enabled=false")


def in_transformers(source, folder):
    convert(source, folder, to="hf")
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder).eval()


def first_batch(arguments):
    """Returns the run's first global batch, as tensors, with the mask that transformers takes."""
    job = prepare_job(load_settings(arguments).config)
    batch = job.samples.batch(job.order.take(0, job.config.batch.global_size)[0])
    batch = {name: torch.as_tensor(values) for name, values in batch.items()}
    batch |= {name: values.long() for name, values in batch.items() if not values.is_floating_point()}
    return batch | {"mask": torch.arange(batch["tokens"].shape[1]) < batch["lengths"][:, None]}


def divergence(student, teacher):
    """Returns T² x the mean KL(teacher || student) of [n, classes] logits."""
    logs = [(logits / TEMPERATURE).log_softmax(-1) for logits in (student, teacher.detach())]
    return TEMPERATURE**2 * F.kl_div(*logs, log_target=True, reduction="batchmean")


def assert_step(run, student, on_labels, on_teacher):
    loss = (1 - WEIGHT) * on_labels + WEIGHT * on_teacher
    loss.backward()
    norm = nn.utils.get_total_norm([p.grad for p in student.parameters() if p.grad is not None])
    expected = {
        "loss": loss.item(),
        "distillation_loss": WEIGHT * on_teacher.item(),
        "grad_norm": norm.item(),
    }
    assert {name: run.rows[0][name] for name in expected} == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize("kind", ["gpt", "bert", "t5"])
def test_pretraining_follows_the_formula(run, baseline, configs, tmp_path, kind):
    own = ["model.sentence_head_layers=0"] * (kind == "bert")
    sources = baseline(kind, *own).folder, baseline(kind, *LARGER).folder
    more = (f"init_from={sources[0]}", f"teacher.model={sources[1]}", *TAUGHT, *ONE_STEP, *own)
    batch = first_batch([configs[kind], *more, f"run_dir={tmp_path}/unused"])
    if kind == "t5":  # transformers has no T5 in Megatron's form.
        student, teacher = (Predictor(source).model for source in sources)
        logits = [
            model.logits(batch["tokens"], batch["decoder_tokens"], batch["lengths"])
            for model in (student, teacher)
        ]
    else:
        student, teacher = (in_transformers(source, tmp_path / str(n)) for n, source in enumerate(sources))
        types = {"token_type_ids": batch["token_types"]} if kind == "bert" else {}
        logits = [
            model(batch["tokens"], attention_mask=batch["mask"], **types)[0] for model in (student, teacher)
        ]
    is_trained = batch["labels"] >= 0
    ours, theirs = (each[is_trained] for each in logits)
    assert_step(
        run(kind, *more),
        student,
        F.cross_entropy(ours, batch["labels"][is_trained]),
        divergence(ours, theirs),
    )


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    """Chat models with 260 tokens, whose vocabularies have so many rows; and a file of chats."""
    folder = tmp_path_factory.mktemp("llamas")
    for rows in (260, 263, 270):
        torch.manual_seed(rows)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.LlamaConfig(
            **sizes, vocab_size=rows, max_position_embeddings=128, initializer_range=0.3
        )
        transformers.LlamaForCausalLM(config).save_pretrained(write_folder(folder / str(rows), TURNS))
    write_lines(folder / "chats.jsonl", [{"prompt": word, "response": word[::-1] * 2} for word in WORDS[:12]])
    return folder


def chat_settings(llamas, teacher_rows, folder, *more):
    return [
        *(f"init_from={llamas}/263", f"teacher.model={llamas}/{teacher_rows}", *TAUGHT, "data.kind=chat"),
        *(
            f"data.train.files={llamas}/chats.jsonl",
            "data.pack=false",
            "batch.micro_size=2",
            "batch.global_size=4",
        ),
        *(
            *ONE_STEP,
            "precision.dtype=fp32",
            "hardware.accelerator=cpu",
            "log.tensorboard=false",
            f"run_dir={folder}",
        ),
        *more,
    ]


@pytest.mark.parametrize(("rows", "ranks"), [(270, "1"), (260, "1"), (260, "2 tensor=2")])
def test_chat_follows_the_formula_on_the_answers_whatever_spare_rows_there_are(llamas, tmp_path, rows, ranks):
    batch = first_batch(chat_settings(llamas, rows, tmp_path))
    student, teacher = (transformers.LlamaForCausalLM.from_pretrained(llamas / str(n)) for n in (263, rows))
    is_trained = batch["labels"] >= 0
    ours, theirs = (model(batch["tokens"]).logits[is_trained] for model in (student, teacher))
    theirs = F.pad(theirs, (0, 263 - rows), value=-1e9)
    with patch("megalith.train.preflight.hardware.launch", on_ranks):
        train(chat_settings(llamas, rows, tmp_path, *layout(ranks)))
    assert_step(
        Run(tmp_path), student, F.cross_entropy(ours, batch["labels"][is_trained]), divergence(ours, theirs)
    )


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """The usual labelled files, and those of classes again with several labels and with numbers."""
    folder = write_sets(tmp_path_factory.mktemp("sets"))
    for name, label_of in (
        ("several", lambda n: ["good", "bad", "so so"][: n % 4]),
        ("numbers", lambda n: n / 7),
    ):
        (folder / name).mkdir()
        for part in ("train", "dev"):
            rows = [(" ".join(WORDS[n : n + 1 + n % 5]), label_of(n)) for n in range(16)]
            write_table(folder / name / f"{part}.classes.csv", ("text", "label"), *rows)
    return folder


@pytest.fixture(scope="module")
def classifier(sets, tmp_path_factory):
    """A teacher whose labels are in another order than a student would find them."""
    return tune(
        tmp_path_factory.mktemp("teacher"), sets, "classification", *LARGER, "data.labels=[so so,bad,good]"
    ).folder


@pytest.mark.parametrize("job", ["classes", "tags", "several", "numbers"])
def test_a_head_follows_the_formula(sets, classifier, tmp_path, job):
    kind, files = (
        "tagging" if job == "tags" else "classification",
        sets / job if job in ("several", "numbers") else sets,
    )
    start = tune(tmp_path / "start", files, kind, *ONE_STEP).folder
    taught_by = classifier if job == "classes" else tune(tmp_path / "teacher", files, kind, *LARGER).folder
    more = [
        f"init_from={start}",
        f"teacher.model={taught_by}",
        *TAUGHT[: 1 if job == "numbers" else 2],
        *ONE_STEP,
    ]
    more += ["data.class_weights=[1,2,5]"] * (job == "classes")
    batch = first_batch([*settings(files, kind, *more), f"run_dir={tmp_path}/unused"])
    student, teacher = (
        in_transformers(source, tmp_path / str(n)) for n, source in enumerate((start, taught_by))
    )
    ours, theirs = (
        model(batch["tokens"], batch["mask"], batch["token_types"]).logits for model in (student, teacher)
    )
    labels, theirs = (
        batch["labels"],
        theirs[..., [teacher.config.label2id[name] for name in student.config.label2id]],
    )
    if job == "numbers":
        terms = F.mse_loss(ours[:, 0], labels), F.mse_loss(ours, theirs.detach())
    elif job == "several":
        pairs = [torch.stack([logits.flatten(), torch.zeros(logits.numel())], 1) for logits in (ours, theirs)]
        terms = F.binary_cross_entropy_with_logits(ours, labels.float()), divergence(*pairs)
    else:
        ours, theirs, labels = (values[labels >= 0] for values in (ours, theirs, labels))
        weights = torch.tensor([1.0, 2, 5]) if job == "classes" else None
        terms = F.cross_entropy(ours, labels, weights), divergence(ours, theirs)
    run = tune(tmp_path / "run", files, kind, *more)
    assert_step(run, student, *terms)
    (dev,) = files.glob("dev.tags.*" if job == "tags" else "dev.classes.*")
    assert run.column("val_loss") == pytest.approx([evaluate(run.folder, dev)["loss"]], rel=1e-5)


def test_rows_keep_their_token_types_for_a_teacher_even_if_the_student_has_none(sets, tmp_path):
    with_types, without = (
        first_batch([*settings(sets, "classification", f"model.token_types={types}"), f"run_dir={tmp_path}"])
        for types in (2, 0)
    )
    assert with_types["token_types"].any() and with_types["token_types"].equal(without["token_types"])


def taught(baseline, kind, teacher=None):
    return (f"teacher.model={baseline(teacher or kind, *LARGER).folder}", CALM_ADAM)


@pytest.mark.parametrize(
    ("kind", "teacher", "ranks"),
    [
        ("gpt", "gpt", "2 pipeline=2 batch.micro_size=2"),
        ("gpt", "moe", "2 expert=2 sharding=full"),
        ("bert", "bert", "2 context=2"),
        pytest.param("gpt", "gpt", "4 tensor=2 sequence=true sharding=full", marks=slow),
        pytest.param("gpt", "gpt", "4 tensor=2 context=2 memory.recompute=full", marks=slow),
        pytest.param("bert", "bert", "4 tensor=2 sequence=true pipeline=2", marks=slow),
        pytest.param("moe", "gpt", "4 expert=2 pipeline=2 sharding=optimizer", marks=slow),
        pytest.param("t5", "t5", "4 pipeline=4 batch.micro_size=2", marks=slow),
        pytest.param(
            "t5", "t5", "4 pipeline=2 virtual_stages=2 sharding=gradients batch.micro_size=2", marks=slow
        ),
    ],
)
def test_every_layout_gives_one_result(run, baseline, kind, teacher, ranks):
    more = taught(baseline, kind, teacher)
    assert_same_run(run(kind, *more, *layout(ranks)), baseline(kind, *more), 5e-5)


@pytest.mark.parametrize(
    "ranks", ["2 pipeline=2 batch.micro_size=1", pytest.param("4 tensor=2 sharding=full", marks=slow)]
)
def test_a_classifier_has_one_result_on_every_layout(sets, classifier, tmp_path, ranks):
    more = (f"teacher.model={classifier}", "data.class_weights=[1,2,5]", "checkpoint.enabled=false")
    runs = [
        tune(tmp_path / name, sets, "classification", *more, *own)
        for name, own in (("a", layout(ranks)), ("b", []))
    ]
    assert_same_run(*runs, 2e-5)


@pytest.mark.parametrize("more", ["precision.half_weights=true", pytest.param("lora.rank=2", marks=slow)])
def test_in_bf16_the_teachers_term_is_near_that_in_fp32(run, baseline, more):
    exact, rough = (
        baseline("gpt", *taught(baseline, "gpt")),
        run("gpt", *taught(baseline, "gpt"), "precision.dtype=bf16", more),
    )
    assert rough.column("distillation_loss")[0] == pytest.approx(
        exact.column("distillation_loss")[0], rel=0.03
    )
    assert rough.column("distillation_loss")[-1] < rough.column("distillation_loss")[0]


@pytest.mark.parametrize(
    ("kind", "own"), [("gpt", "model.z_loss=0.01"), pytest.param("hdf5", "seed=1", marks=slow)]
)
def test_a_weight_of_0_is_training_without_a_teacher(run, baseline, kind, own):
    distilled = run(kind, *taught(baseline, kind), own, "teacher.weight=0")
    assert_same_run(distilled, baseline(kind, CALM_ADAM, own), 1e-5, scores_of(kind))


def test_packed_chats_give_the_result_of_unpacked_ones(llamas, tmp_path):
    for name, more in (("rows", []), ("packed", ["data.pack=true", "data.drop_last=false"])):
        train(
            chat_settings(llamas, 270, tmp_path / name, "data.max_length=128", "batch.global_size=12", *more)
        )
    rows, packed = (Run(tmp_path / name).rows[0] for name in ("rows", "packed"))
    assert packed["consumed_samples"] < rows["consumed_samples"]
    for name in ("loss", "distillation_loss", "grad_norm"):
        assert packed[name] == pytest.approx(rows[name], rel=1e-4)


def test_the_teacher_is_never_saved_and_a_resume_needs_the_same(run, baseline, refusal, tmp_path):
    teacher = shutil.copytree(baseline("gpt", *LARGER).folder / "model", tmp_path / "teacher")
    more = (*DROPOUT, "duration.pause_every=2")
    paused = run("gpt", f"teacher.model={teacher}", *more, name="run")
    assert (
        read_checkpoint_weights(paused.folder / "checkpoints" / "step=2").keys()
        == baseline("gpt").weights.keys()
    )

    moved = teacher.rename(tmp_path / "moved")
    assert "teacher.model" in refusal("gpt", f"teacher.model={teacher}", *more)
    shutil.copytree(baseline("gpt", *LARGER, "duration.steps=3").folder / "model", teacher)
    assert f"the teacher {teacher} has other weights" in refusal("gpt", f"teacher.model={teacher}", *more)
    resumed = run("gpt", f"teacher.model={moved}", *more, name="run")
    assert_same_run(resumed, run("gpt", f"teacher.model={moved}", *DROPOUT, name="unbroken"))


def test_a_teacher_that_cannot_teach_is_refused_with_the_fix(sets, classifier, baseline, configs, tmp_path):
    def refused(arguments, teacher):
        with pytest.raises(TrainError) as caught:
            check([*arguments, f"teacher.model={teacher}", f"run_dir={tmp_path}/run"])
        return str(caught.value)

    words = VOCAB.read_text().splitlines()
    (tmp_path / "vocab.txt").write_text("\n".join([*words[:-2], *words[:-3:-1]]) + "\n")
    two = write_table(tmp_path / "two.csv", ("text", "label"), *zip(WORDS, ["good", "bad"], strict=False))
    other = write_table(
        tmp_path / "other.csv", ("text", "label"), *zip(WORDS, ["good", "bad", "ugly"], strict=False)
    )
    classes, gpt = settings(sets, "classification"), baseline("gpt", *LARGER).folder
    alone = [*classes, "data.validation=null"]
    for arguments, teacher, expected in [
        ([*classes, f"tokenizer.vocab_file={tmp_path}/vocab.txt"], classifier, "has another tokenizer: id "),
        (
            [*alone, f"data.train.files={two}"],
            classifier,
            "also has 'so so'. Set data.labels=[so so,bad,good]",
        ),
        ([*alone, f"data.train.files={other}"], classifier, "lacks 'ugly' among so so,bad,good"),
        (settings(sets, "tagging"), classifier, "has no tagging head"),
        (settings(sets / "several", "classification"), classifier, "has no multi-label head"),
        (
            settings(sets, "spans"),
            classifier,
            "is for pretraining, chat, classification and tagging, not spans",
        ),
        ([configs["bert"]], classifier, "has no head that predicts tokens"),
        (classes, gpt, "is a GPT, and the student a BERT"),
        (
            [configs["gpt"], "model.max_positions=64", "data.seq_length=40"],
            gpt,
            "Set data.seq_length to 32 or less",
        ),
        (
            [configs["gpt"], "model.hidden_size=24", "model.num_heads=3", *layout("3 tensor=3")],
            gpt,
            f"for the teacher {gpt}, parallel.tensor (3) does not divide its num_heads (4)",
        ),
    ]:
        assert expected in refused(arguments, teacher)


class Line(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor([slope]))

    def forward(self, x, target=None):
        y = self.slope * x
        return {"y": y} if target is None else {"loss": (y - target["y"]).square().sum()}


class LineSpec(ModelSpec):
    def __init__(self, slope, **frozen):
        self.slope, self.frozen_models = slope, frozen

    def build(self):
        return Line(self.slope)

    def prepare(self, batch):
        return Prepared({"x": torch.tensor(batch).float()}, {"loss": len(batch)})


class Numbers:
    def __len__(self):
        return 4

    def batch(self, indices):
        return np.asarray(indices) + 1


class Imitation(Task):
    def model(self):
        return LineSpec(1.0, target=FrozenModel(LineSpec(3.0)))

    def training_data(self):
        return Rows(Numbers(), self.config)


def test_a_users_task_can_declare_a_frozen_model(tmp_path):
    own = [
        "batch.micro_size=2",
        "batch.global_size=4",
        "duration.steps=1",
        "optimizer.lr=0.1",
        "log.tensorboard=false",
    ]
    train([*own, "hardware.accelerator=cpu", "precision.dtype=fp32", f"run_dir={tmp_path}"], task=Imitation())
    assert Run(tmp_path).column("loss") == [np.mean([(2 * x) ** 2 for x in (1, 2, 3, 4)])]
    assert Run(tmp_path).weights.keys() == {"slope"}


class Agreement(Objective):
    losses = ("distance",)

    def prepare(self, batch, positions):
        return {}, {"distance": len(positions[0])}

    def __call__(self, states, inputs):
        return {"distance": (states.head_logits() - inputs["judge"]["logits"]).square().sum()}


class Pairs:
    def __len__(self):
        return 8

    def batch(self, indices):
        tokens = np.asarray(indices)[:, None] + np.arange(5, 9)
        zeros = np.zeros_like(tokens)
        return {"tokens": tokens, "token_types": zeros, "lengths": 4 + zeros[:, 0], "labels": zeros[:, 0]}


class Judged(Task):
    def model(self):
        spec = TransformerSpec(self.config.model, Agreement())
        judge = PretrainedSpec(self.config.init_from, lambda states, _: {"logits": states.head_logits() + 2})
        spec.frozen_models = {"judge": FrozenModel(judge)}
        return spec

    def training_data(self):
        return Rows(Pairs(), self.config)

    def evaluations(self, part):
        return [Evaluation(Pairs())] if part == "validation" else []


def test_a_stored_model_can_be_frozen_for_training_and_validation_on_a_pipeline(classifier, tmp_path):
    own = [f"init_from={classifier}", *SHORT, "validation.at_start=true", *layout("2 pipeline=2")]
    with patch("megalith.train.preflight.hardware.launch", on_ranks):
        train([*own, f"run_dir={tmp_path}"], task=Judged())
    # At first each of the three logits is the judge's less 2.
    assert (Run(tmp_path).column("val_loss")[0], Run(tmp_path).column("loss")[0]) == pytest.approx((12, 12))
    assert Run(tmp_path).column("val_loss")[-1] < 12
