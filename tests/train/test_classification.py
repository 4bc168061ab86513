"""Several labels for a row, class weights, label smoothing, reports, probabilities, and held-out validation rows."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from megalith.train import Decoding, Predictor, TrainError, check, convert, evaluate, load_settings, train
from megalith.train.preflight.job import prepare_job
from tests.support import hub, megalith, shared
from tests.train.labelled import (
    SHORT,
    TINY,
    WORDS,
    read_lines,
    tune,
    write_lines,
    write_sets,
    write_table,
)
from tests.train.runs import Run, assert_same_run, layout

NAMES = ["anger", "fear", "joy", "not sure"]
ONE_STEP = ("duration.steps=1", "batch.global_size=12", "data.shuffle=false", "optimizer.clip=0")
WEIGHTED = ("data.class_weights={bad: 0.1, good: 3}", "data.label_smoothing=0.2")


def with_label_sets(count, seed):
    """Returns texts that have a label for each of the first four words that they contain."""
    rng = random.Random(seed)
    texts = [rng.sample(WORDS[:12], rng.randint(1, 5)) for _ in range(count)]
    return [
        (" ".join(words), [n for n, word in zip(NAMES, WORDS, strict=False) if word in words])
        for words in texts
    ]


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    return write_sets(tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    for seed, (part, count) in enumerate((("train", 48), ("dev", 21))):
        write_table(folder / f"{part}.classes.csv", ("text", "labels"), *with_label_sets(count, seed))
    return folder


@pytest.fixture(scope="module")
def multi(several, tmp_path_factory):
    more = (
        "duration.steps=12",
        "validation.every=4",
        "checkpoint.keep=-1",
        f"data.test.files={several}/dev.classes.csv",
    )
    return tune(tmp_path_factory.mktemp("multi"), several, "classification", *more)


def in_transformers(source, folder):
    import transformers

    convert(source, folder, to="hf")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"truncation": True, "max_length": 16, "padding": True, "return_tensors": "pt"}
    return model, lambda *texts: tokenizer(*map(list, texts), **options)


def micro_f1(predicted, wanted):
    return 2 * (predicted & wanted).sum() / (predicted.sum() + wanted.sum())


def outcome(file, *overrides):
    """Returns what `check` prints, or its refusal."""
    try:
        return check(arguments(file, *overrides))
    except TrainError as error:
        return str(error)


def arguments(file, *overrides):
    return [
        *TINY,
        *SHORT,
        "data.kind=classification",
        f"data.train.files={file}",
        f"run_dir={file}.run",
        *overrides,
    ]


@torch.no_grad()
def test_several_labels_have_transformers_probabilities_and_the_best_threshold(multi, several, tmp_path):
    model, encode = in_transformers(multi.folder, tmp_path / "hf")
    assert (model.config.problem_type, list(model.config.label2id)) == ("multi_label_classification", NAMES)
    texts, labels = zip(*with_label_sets(21, 1), strict=True)
    wanted = np.array([[name in own for name in NAMES] for own in labels])
    assert {0, 1, 2} <= set(wanted.sum(1))
    output = model(**encode(texts), labels=torch.tensor(wanted).float())
    probabilities, last = output.logits.sigmoid().numpy(), multi.rows[-2]
    best = max(micro_f1(probabilities > level / 100, wanted) for level in range(1, 100))
    assert last["validation_threshold"] == model.config.multi_label_threshold != 0.5
    assert last["validation_micro_f1"] == pytest.approx(best) == multi.rows[-1]["test_micro_f1"]
    assert last["val_loss"] == pytest.approx(output.loss.item(), rel=1e-5)

    for source in (multi.folder, tmp_path / "hf"):
        file = tmp_path / f"{source.name}.jsonl"
        result = megalith(
            "test", source, "--input", several / "dev.classes.csv", "--json", "--predictions", file
        )
        scores, rows = json.loads(result.stdout), read_lines(file)
        np.testing.assert_allclose([row["probabilities"] for row in rows], probabilities, atol=1e-5)
        assert [row["label"] for row in rows] == list(labels)
        again = json.loads(megalith(*result.stderr.split("again: megalith ")[1].split(), "--json").stdout)
        for key in ("micro_f1", "f1"):
            assert scores[key] == last[f"validation_{key}"] == again[key]


def test_each_checkpoint_has_its_own_threshold_and_the_export_that_of_the_best(multi, several, tmp_path):
    logged = {f"step={row['step']}": row["validation_threshold"] for row in multi.rows if "val_loss" in row}
    thresholds = {
        name: Predictor(multi.folder / "checkpoints" / name).model.config.head.threshold for name in logged
    }
    assert thresholds == logged and len(set(logged.values())) > 1
    first = ("checkpoint.export_best=true", "checkpoint.monitor=step", "checkpoint.mode=min")
    run = tune(tmp_path, several, "classification", "duration.steps=12", "validation.every=4", *first)
    assert Predictor(run.folder).model.config.head.threshold == logged["step=4"] != logged["step=12"]


def test_a_resumed_multi_label_run_is_the_unbroken_one(multi, several, tmp_path):
    more = ("duration.steps=12", "validation.every=4", f"data.test.files={several}/dev.classes.csv")
    for _ in range(2):
        run = tune(tmp_path, several, "classification", *more, "duration.pause_every=6")
    assert_same_run(run, multi, scores=("validation_threshold", "test_micro_f1"))


def test_an_adapter_keeps_its_labels_and_its_threshold(multi, several, tmp_path):
    convert(multi.folder, tmp_path / "base", to="hf")
    run = tune(tmp_path / "run", several, "classification", f"init_from={tmp_path}/base", "lora.rank=2")
    convert(run.folder, tmp_path / "adapter", to="peft")
    ours, reopened = (Predictor(source).model.config.head for source in (run.folder, tmp_path / "adapter"))
    assert reopened == ours and ours.threshold == run.column("validation_threshold")[-1] != 0.5


def test_a_threshold_of_the_users_own(multi, several, tmp_path):
    predictor = Predictor(multi.folder)
    assert predictor.predict([WORDS[0]], threshold=1e-6) == [NAMES]
    assert predictor.predict([WORDS[0]], threshold=1 - 1e-6) == [[]]
    with pytest.raises(TrainError, match="between 0 and 1"):
        predictor.predict([WORDS[0]], threshold=50)
    run = tune(tmp_path, several, "classification", "data.threshold=0.999", "checkpoint.enabled=false")
    assert run.column("validation_micro_f1") == [0] and not run.column("validation_threshold")
    assert evaluate(run.folder, several / "dev.classes.csv")["micro_f1"] == 0
    assert evaluate(run.folder, several / "dev.classes.csv", threshold=0.001)["micro_f1"] > 0


@pytest.mark.parametrize(
    ("spell", "overrides"),
    [
        (json.dumps, []),
        (np.array, []),
        ("|".join, ["data.label_separator=|"]),
        (lambda labels: str(set(labels) or ""), ["data.label_separator=,"]),
        (
            lambda labels: ", ".join(str(NAMES.index(name)) for name in labels),
            ["data.label_separator=,", f"data.labels={NAMES}"],
        ),
        (lambda labels: [float(name in labels) for name in NAMES], [f"data.labels={NAMES}"]),
    ],
)
def test_each_spelling_of_several_labels_gives_the_same_rows(tmp_path, spell, overrides):
    rows = with_label_sets(20, 0)
    file = write_table(
        tmp_path / "rows.csv", ("text", "label"), *((text, spell(labels)) for text, labels in rows)
    )
    job = prepare_job(load_settings(arguments(file, *overrides)).config)
    assert job.spec.config.head.labels == tuple(NAMES)
    assert job.samples.batch(np.arange(20))["labels"].tolist() == [
        [name in own for name in NAMES] for _, own in rows
    ]


@pytest.mark.parametrize(
    ("labels", "overrides", "expected"),
    [
        ([["a", "b"], None], [], "line 2: the label is empty"),
        ([["a", "b"], [["a"]]], [], "line 2: the label is [['a']]. Give one label, or a list"),
        ([["a", "b"], ["c"]], ["data.labels=[a,b]"], "line 2: the label 'c' is none of the model's"),
        ([[], ["a", "a"]], [], "every label is 'a'"),
        (["a", "b", "a|b"], ["data.label_separator=,"], "line 3: the label 'a|b' seems to be several"),
        ([["a", "b"], ["A"]], [], "the label 'A' is also spelt 'a'"),
        ([[1, 2], [0.5]], ["data.regression=true"], "line 1: there are 2 labels"),
        (["a", "b"], ["data.threshold=0.3"], "data.threshold has no use"),
        ([0.5, 1.5], ["data.label_smoothing=0.1"], "data.label_smoothing has no use"),
        (["a", "b"], ["data.class_weights=[1,2,3]"], "has 3 numbers, but there are 2 labels (a, b)"),
        (["a", "b"], ["data.class_weights.c=2"], "names 'c', which is none of the labels"),
        (["a", "b"], ["data.class_weights=[0,0]"], "is 0 for every label"),
        (["a", "b"], ["data.validation_share=0.5"], "holds out no row"),
    ],
)
def test_mistakes_are_named_before_training(tmp_path, labels, overrides, expected):
    rows = [{"text": word, "label": label} for word, label in zip(WORDS, labels, strict=False)]
    assert expected in outcome(write_lines(tmp_path / "rows.jsonl", rows), *overrides)


def test_a_model_of_one_label_refuses_a_list(sets, several):
    overrides = [
        f"data.validation.files={several}/train.classes.csv",
        "data.columns.text=text",
        "data.columns.ignore=text_pair",
    ]
    rows = write_table(several / "single.csv", ("text", "label"), *zip(WORDS, NAMES, strict=False))
    assert "labels, but the model gives each row one" in outcome(rows, *overrides)


def first_step(start, sets, tmp_path, *overrides):
    """Returns a step from a trained model on the first 12 rows, and that model in transformers."""
    run = tune(tmp_path / "run", sets, "classification", f"init_from={start}", *ONE_STEP, *overrides)
    return run, *in_transformers(start, tmp_path / "hf")


def assert_step_follows(run, model, loss):
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert (run.rows[0]["loss"], run.rows[0]["grad_norm"]) == pytest.approx(
        (loss.item(), norm.item()), rel=1e-4
    )


@pytest.fixture(scope="module")
def single(sets, tmp_path_factory):
    return tune(
        tmp_path_factory.mktemp("single"), sets, "classification", *WEIGHTED, "checkpoint.enabled=false"
    )


def test_class_weights_and_smoothing_are_torchs_over_the_global_batch(single, sets, tmp_path):
    run, model, encode = first_step(single.folder, sets, tmp_path, *WEIGHTED)
    rows = [line.split(",") for line in (sets / "train.classes.csv").read_text().splitlines()[1:13]]
    *texts, names = zip(*rows, strict=True)
    labels = torch.tensor([model.config.label2id[name] for name in names])
    logits = model(**encode(*texts)).logits
    assert_step_follows(
        run, model, F.cross_entropy(logits, labels, torch.tensor([0.1, 3, 1]), label_smoothing=0.2)
    )
    assert run.column("val_loss") == pytest.approx(
        [evaluate(run.folder, sets / "dev.classes.csv")["loss"]], rel=1e-5
    )


def test_balanced_weights_of_several_labels_even_out_positives_and_negatives(multi, several, tmp_path):
    overrides = ("data.class_weights=balanced", "data.label_smoothing=0.2")
    run, model, encode = first_step(multi.folder, several, tmp_path, *overrides)
    texts, labels = zip(*with_label_sets(48, 0), strict=True)
    wanted = torch.tensor([[name in own for name in NAMES] for own in labels]).float()
    loss = F.binary_cross_entropy_with_logits(
        model(**encode(texts[:12])).logits,
        wanted[:12] * 0.8 + 0.1,
        pos_weight=(1 - wanted).sum(0) / wanted.sum(0),
    )
    assert_step_follows(run, model, loss)


def test_balanced_weights_are_inverse_to_the_classes_counts(tmp_path):
    file = write_table(
        tmp_path / "train.classes.csv", ("text", "label"), *zip(WORDS, "aaaaaabbc", strict=False)
    )
    shutil.copy(file, tmp_path / "dev.classes.csv")
    balanced, listed = (
        tune(
            tmp_path / name,
            tmp_path,
            "classification",
            f"data.class_weights={weights}",
            "checkpoint.enabled=false",
        )
        for name, weights in (("balanced", "balanced"), ("listed", "[1,3,6]"))
    )
    assert_same_run(balanced, listed, 1e-6)


@pytest.mark.parametrize(
    "ranks",
    [
        "1 batch.micro_size=1",
        "2 batch.micro_size=2 sharding=full",
        pytest.param("2 pipeline=2", marks=pytest.mark.slow),
        pytest.param("4 tensor=2 context=2", marks=pytest.mark.slow),
    ],
)
def test_class_weights_give_one_result_on_every_layout(single, sets, tmp_path, ranks):
    assert_same_run(tune(tmp_path, sets, "classification", *WEIGHTED, *layout(ranks)), single, 2e-5)


@pytest.mark.parametrize(
    "ranks", ["2 pipeline=2", pytest.param("4 tensor=2 batch.micro_size=1", marks=pytest.mark.slow)]
)
def test_several_labels_give_one_result_on_every_layout(multi, several, tmp_path, ranks):
    more = (
        "duration.steps=12",
        "validation.every=4",
        f"data.test.files={several}/dev.classes.csv",
        *layout(ranks),
    )
    run = tune(tmp_path, several, "classification", *more)
    assert_same_run(run, multi, 1e-4, scores=("validation_threshold", "validation_micro_f1", "test_f1"))


def test_class_weights_change_a_taggers_training(sets, tmp_path):
    plain, weighted = (
        tune(tmp_path / str(number), sets, "tagging", "duration.steps=1", *more)
        for number, more in enumerate(([], ["data.class_weights.O=0.1", "batch.micro_size=2"]))
    )
    assert plain.column("loss") != pytest.approx(weighted.column("loss"), rel=1e-3)
    report = evaluate(plain.folder, sets / "dev.tags.conll", per_class=True)
    assert sum(row["support"] for row in report["per_class"].values()) == report["entities"]


def test_probabilities_by_name_and_a_report_at_many_classes(tmp_path):
    names = [f"class {number:02}" for number in range(25)]
    file = write_table(tmp_path / "train.classes.csv", ("text", "label"), *zip(WORDS, names, strict=False))
    shutil.copy(file, tmp_path / "dev.classes.csv")
    run = tune(tmp_path / "run", tmp_path, "classification", "data.validation.metric.name=average_precision")
    model, encode = in_transformers(run.folder, tmp_path / "hf")
    expected = model(**encode(WORDS[:25])).logits.softmax(1).detach()
    predictor = Predictor(run.folder)
    assert predictor.rows(WORDS[0])[0].keys() == {"input", "pred", "score"}
    (row,) = predictor.rows(WORDS[0], probabilities=True)
    assert row["class_probabilities"] == pytest.approx(
        dict(zip(names, expected[0].tolist(), strict=True)), abs=1e-5
    )
    likeliest = [names[number] for number in expected[0].topk(3).indices]
    assert list(predictor.rows(WORDS[0], Decoding(top_k=3))[0]["class_probabilities"]) == likeliest
    line = megalith("predict", run.folder, "--text", WORDS[0], "--top-k", 2).stdout
    assert line.startswith(f"{likeliest[0]}\t{likeliest[0]} 0.") and likeliest[2] not in line

    # Each class has one example, whose rank among that class's probabilities gives its average precision.
    ranks = (expected >= expected.diagonal()).sum(0)
    assert run.column("validation_average_precision") == pytest.approx([(1 / ranks).mean().item()])
    scores = evaluate(run.folder, file, per_class=True, top_k=2, predictions=tmp_path / "rows.jsonl")
    assert list(read_lines(tmp_path / "rows.jsonl")[0]["class_probabilities"]) == likeliest[:2]
    assert [row["recall"] for row in scores["per_class"].values()] == (
        expected.argmax(1) == torch.arange(25)
    ).tolist()
    assert np.mean([row["f1"] for row in scores["per_class"].values()]) == pytest.approx(scores["f1"])
    assert "support" in megalith("test", run.folder, "--input", file, "--per-class").stdout


@pytest.fixture(scope="module")
def repeated(tmp_path_factory):
    """A file of 150 texts, each also in capitals, and 30 classes that have only one of them."""
    texts = [f"{first} {second}" for first in WORDS[:15] for second in WORDS[:10]]
    rows = [(text, f"rare {n}" if n < 30 else "ab"[n % 2]) for n, text in enumerate(texts)]
    shouted = [(text.upper().replace(" ", "  "), label) for text, label in rows]
    return write_table(tmp_path_factory.mktemp("repeated") / "rows.csv", ("text", "label"), *rows, *shouted)


def sides(file, *overrides):
    """Returns the token ids and the label of each training row and each validation row."""
    job = prepare_job(load_settings(arguments(file, *overrides)).config)
    sources = [job.samples, *(evaluation.source for evaluation in job.evaluations["validation"])]
    batches = [source.batch(np.arange(len(source))) for source in sources]
    rows = [
        zip(one["tokens"].tolist(), one["lengths"], one["labels"].tolist(), strict=True) for one in batches
    ]
    return [[(tuple(ids[:length]), label) for ids, length, label in side] for side in rows]


def test_a_share_is_held_out_with_no_text_on_both_sides(repeated):
    trained, held = sides(repeated)
    assert len(trained) + len(held) == 300 and 10 <= len(held) <= 50
    assert set(trained).isdisjoint(held) and len({label for _, label in trained}) == 32
    assert sides(repeated, "seed=5") == [trained, held]
    assert set(sides(repeated, "data.validation_share=0.4")[1]) > set(held)
    assert f"{len(held)} of the 300 rows of {repeated} are held out" in outcome(repeated)
    for override in ("data.validation_share=0", "validation.batches=0", f"data.validation.files={repeated}"):
        assert len(sides(repeated, override)[0]) == 300


def test_a_cached_file_gives_the_same_sides(several, tmp_path, monkeypatch):
    more = (several / "train.classes.csv", "data.validation_share=0.3", f"data.cache_dir={tmp_path}")
    expected = sides(*more)
    monkeypatch.setattr("megalith.indexed_data.indexed.records._SMALLEST_CACHED", 1)
    assert sides(*more) == sides(*more) == expected and len(expected) == 2 and any(tmp_path.iterdir())


def test_a_resume_keeps_its_rows(repeated, tmp_path):
    def run(name, *more):
        result = megalith("train", *arguments(repeated, f"run_dir={tmp_path / name}", *more))
        return Run(tmp_path / name) if result.exit_code == 0 else result.stderr

    run("paused", "duration.pause_every=2")
    assert "data.validation_share was auto and is 0.3" in run("paused", "data.validation_share=0.3")
    assert_same_run(run("paused"), run("unbroken"))
    # This is also how a run of an earlier release stands: it has recorded no share.
    run("whole", "data.validation_share=0", "duration.pause_every=2")
    assert_same_run(run("whole"), run("whole unbroken", "data.validation_share=0"), scores=())


@pytest.mark.slow
def test_a_model_trained_on_goemotions_has_the_same_probabilities_in_transformers(tmp_path):
    import transformers

    folder = shared("data/goemotions")
    names = (folder / "labels.txt").read_text().split()
    files = [
        f"data.train.files={folder}/train-first-17000.tsv",
        "data.columns.text=0",
        "data.columns.label=1",
        "data.label_separator=,",
    ]
    start = [
        f"init_from={hub('sentence-transformers/all-MiniLM-L6-v2')}",
        "data.kind=classification",
        f"data.labels={names}",
    ]
    short = [
        "duration.steps=8",
        "validation.batches=2",
        "optimizer.lr=5e-4",
        "precision.dtype=fp32",
        "hardware.accelerator=cpu",
    ]
    train([*start, *files, *short, f"run_dir={tmp_path}/run"])
    lines = (folder / "test.tsv").read_text(encoding="utf-8").splitlines(keepends=True)[:100]
    (tmp_path / "test.tsv").write_text("".join(lines), encoding="utf-8")
    evaluate(tmp_path / "run", tmp_path / "test.tsv", predictions=tmp_path / "rows.jsonl", probabilities=True)
    rows = read_lines(tmp_path / "rows.jsonl")
    assert [row["label"] for row in rows] == [
        [names[int(n)] for n in line.split("\t")[1].split(",")] for line in lines
    ]

    convert(tmp_path / "run", tmp_path / "hf", to="hf")
    pipeline = transformers.pipeline("text-classification", tmp_path / "hf", top_k=None, device="cpu")
    for row, scores in zip(rows, pipeline([row["input"] for row in rows]), strict=True):
        assert row["class_probabilities"] == pytest.approx(
            {one["label"]: one["score"] for one in scores}, abs=1e-5
        )
