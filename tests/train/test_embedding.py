"""Training embedding models: the losses against plain formulas, every layout against one process, and bad input."""

import json
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.nn import functional as F

from megalith import models
from megalith.train import TrainError, check, load_settings, show_batch, train
from megalith.train.model.staged import StagedModel
from megalith.train.tasks.embedding import losses
from tests.support import FIXTURES, megalith
from tests.train import retrieval
from tests.train.labelled import write_lines, write_table
from tests.train.retrieval import PAIRS, QUERIES, plain_vector, settings, tune
from tests.train.runs import DROPOUT, Run, assert_other_losses, assert_same_run, layout

FIRST_STEP = ("duration.steps=1", "data.shuffle=false", "checkpoint.enabled=false", "data.validation=null")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return retrieval.write_files(tmp_path_factory.mktemp("embedding"))


@pytest.fixture(scope="module")
def one_batch(files):
    return tune(files / "one_batch", files, "batch.micro_size=8")


def contrastive(vector, widths=(16,), temperature=0.05, shared=True, most=None, prompts=("", "")):
    """The mean loss of the first eight rows, text by text."""
    rows, total = QUERIES[:8], 0
    for row in rows:
        others = [other["positive"] for other in rows]
        others += [text for other in (rows if shared else [row]) for text in other["negatives"][:most]]
        own = {other["positive"] for other in rows if other["query"] == row["query"]}
        others = [
            text for text in others if text not in own and prompts[1] + text != prompts[0] + row["query"]
        ]
        query = vector(prompts[0] + row["query"])
        documents = torch.stack([vector(prompts[1] + text) for text in (row["positive"], *others)])
        for width in widths:
            cosines = F.cosine_similarity(query[None, :width], documents[:, :width])
            total = total - (cosines / temperature).log_softmax(0)[0]
    return total / len(rows)


def on_pairs(vector, kind):
    cosines = torch.stack([vector(first) @ vector(second) for first, second, _ in PAIRS[:8]])
    scores = torch.tensor([score for *_, score in PAIRS[:8]])
    if kind == "mse":
        return F.mse_loss(cosines, scores / 5)
    return (20 * (cosines[:, None] - cosines))[scores[:, None] < scores].exp().sum().log1p()


@pytest.mark.parametrize(
    ("family", "pooling", "overrides", "formula"),
    [
        ("bert", "mean", [], contrastive),
        ("gpt", "last", ["data.matryoshka=[4,8]"], lambda v: contrastive(v, widths=(16, 8, 4))),
        (
            "gpt",
            "mean",
            ["data.pooling=mean", "data.temperature=0.2"],
            lambda v: contrastive(v, temperature=0.2),
        ),
        (
            "bert",
            "first",
            ["data.pooling=first", "data.share_negatives=false"],
            lambda v: contrastive(v, shared=False),
        ),
        ("bert", "last", ["data.pooling=last", "data.hard_negatives=1"], lambda v: contrastive(v, most=1)),
        (
            "bert",
            "max",
            ["data.pooling=max", "data.query_prompt='the '", "data.document_prompt='a '"],
            lambda v: contrastive(v, prompts=("the ", "a ")),
        ),
        ("bert", "mean", ["data.train.files={}/pairs.csv"], lambda v: on_pairs(v, "cosent")),
        ("bert", "mean", ["data.train.files={}/pairs.csv", "data.loss=mse"], lambda v: on_pairs(v, "mse")),
    ],
)
def test_the_loss_and_its_gradient_are_the_formulas(
    family, pooling, overrides, formula, files, tmp_path, monkeypatch
):
    monkeypatch.setattr(losses, "_SCORES_AT_ONCE", 60)  # The queries then take several turns.
    overrides = [
        f"init_from={files / family}",
        "batch.micro_size=2",
        *(one.format(files) for one in overrides),
    ]
    row = tune(tmp_path, files, *FIRST_STEP, *overrides).rows[0]
    model, known = models.load_model(files / family), {}
    loss = formula(
        lambda text: (
            known[text] if text in known else known.setdefault(text, plain_vector(model, text, pooling))
        )
    )
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


@pytest.mark.parametrize(
    "where",
    [
        "1 batch.micro_size=1",
        "2 batch.micro_size=1",
        "2 pipeline=2 batch.micro_size=2",
        *(
            pytest.param(where, marks=pytest.mark.slow)
            for where in (
                "2 tensor=2 sequence=true",
                "2 context=2",
                "2 pipeline=2 batch.micro_size=2 hardware.compile=true hardware.compile_backend=eager",
                "2 sharding=full batch.micro_size=2 hardware.compile=true hardware.compile_backend=eager",
                "2 sharding=full batch.micro_size=2",
                "4 pipeline=2 sharding=optimizer batch.micro_size=1",
                "1 memory.recompute=full data.workers=1",
            )
        ),
    ],
)
def test_no_layout_changes_the_result(where, files, one_batch, tmp_path):
    run = tune(tmp_path, files, *layout(where))
    assert_same_run(run, one_batch, 1e-4)
    assert run.column("validation_ndcg@10") == pytest.approx(one_batch.column("validation_ndcg@10"))


def test_a_batch_with_fewer_texts_than_micro_batches_has_no_loss_from_its_repeats(files, tmp_path):
    same = write_lines(tmp_path / "same.jsonl", [QUERIES[0]] * 8)
    run = tune(
        tmp_path / "run", files, *FIRST_STEP, f"data.train.files={same}", *layout("2 batch.micro_size=1")
    )
    assert (run.column("loss"), run.column("consumed_samples")) == ([0], [8])


@pytest.mark.parametrize("has_graphs", [False, True])
def test_the_second_pass_repeats_the_dropout_of_the_first(has_graphs, files, tmp_path):
    """A run that replays CUDA graphs gives every micro-batch a first pass, and any other skips one."""
    passes = {False: [], True: []}

    def note(module, _, vectors):
        if isinstance(getattr(module, "config", None), models.HeadConfig):
            passes[torch.is_grad_enabled()].append(vectors.detach())

    with (
        torch.nn.modules.module.register_module_forward_hook(note),
        patch.object(StagedModel, "replays_graphs", has_graphs),
    ):
        run = tune(tmp_path / "run", files, *FIRST_STEP, *DROPOUT, "batch.micro_size=2")
    assert (len(passes[False]), len(passes[True])) == (3 + has_graphs, 4)
    torch.testing.assert_close(passes[False], passes[True][not has_graphs :])
    texts = (
        {row["query"] for row in QUERIES[:8]},
        {t for r in QUERIES[:8] for t in (r["positive"], *r["negatives"])},
    )
    assert has_graphs or sum(map(len, passes[True])) == sum(map(len, texts))  # Graphs add filler rows.
    assert_other_losses(run, tune(tmp_path / "plain", files, *FIRST_STEP, "batch.micro_size=2"))


@pytest.mark.slow
def test_both_passes_run_the_same_compiled_code(files, tmp_path):
    modes, keep = [], lambda graph, _: modes.append(torch.is_grad_enabled()) or graph.forward
    torch.compiler.reset()
    with patch("torch.compile", partial(lambda compile, f, **_: compile(f, backend=keep), torch.compile)):
        tune(
            tmp_path,
            files,
            *FIRST_STEP,
            *DROPOUT,
            "batch.micro_size=2",
            "hardware.compile=true",
            "hardware.compile_backend=eager",
        )
    assert modes and all(modes)


def test_a_run_with_lora_and_dropout_resumes_exactly(files, tmp_path):
    overrides = (*DROPOUT, "lora.rank=2", "lora.dropout=0.1", "data.query_prompt='the '")
    unbroken = tune(tmp_path / "unbroken", files, *overrides)
    tune(tmp_path / "paused", files, *overrides, "duration.pause_every=2")
    with pytest.raises(TrainError, match="cannot resume"):
        tune(tmp_path / "paused", files, *overrides, "data.pooling=first")
    assert_same_run(tune(tmp_path / "paused", files, *overrides), unbroken)
    assert torch.equal(
        unbroken.weights["embedding.weight"], models.read_weights(files / "bert")["embedding.weight"]
    )


def test_check_and_data_batch_show_the_rows(files):
    report = check(settings(files, "data.matryoshka=[8]", "data.query_prompt='the '", "data.max_length=8"))
    for line in (
        "21 queries, with 21 hard negatives",
        "by mean pooling, normalised",
        "query 'the '",
        "widths 16, 8",
    ):
        assert line in report
    assert "inputs are cut to 8 tokens" in report
    assert f"negative: [CLS] {QUERIES[1]['negatives'][0]} [SEP]" in show_batch(
        settings(files, "data.shuffle=false"), 1
    )


def test_the_files_that_people_have_give_the_same_run(files, tmp_path):
    rows = QUERIES[:8]
    padded = [[row["query"], row["positive"], *(row["negatives"] + ["", ""])[:2]] for row in rows]
    nemo = [{"query": r["query"], "pos_doc": r["positive"], "neg_doc": r["negatives"]} for r in rows]
    dpr = [
        {
            "question": r["query"],
            "positive_ctxs": [{"text": r["positive"]}],
            "hard_negative_ctxs": [{"text": t} for t in r["negatives"]],
        }
        for r in rows
    ]
    (tmp_path / "dpr.json").write_text(json.dumps(dpr))
    forms = [
        [write_lines(tmp_path / "nemo.jsonl", nemo)],
        [tmp_path / "dpr.json"],
        [
            write_table(
                tmp_path / "wide.csv",
                ("Anchor", "Positive", "negative_1", "negative_2"),
                *padded,
                delimiter=";",
            )
        ],
        [write_table(tmp_path / "lists.csv", ("query", "pos", "neg"), *(row.values() for row in rows))],
        [write_table(tmp_path / "bare.tsv", *padded, delimiter="\t"), "data.header=false"],
        [
            write_table(tmp_path / "own.csv", "qpxy", *padded),
            "data.columns={query: q, positive: p, negatives: [x, y]}",
        ],
    ]
    expected = show_batch(settings(files, "data.shuffle=false"), 1)
    for file, *overrides in forms:
        given = [f"data.train.files={file}", "data.validation=null", "data.shuffle=false", *overrides]
        assert show_batch(settings(files, *given), 1) == expected, file


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (
            [{"query": "a", "positive": "b"}, {"query": "c", "positive": " "}],
            [],
            "line 2: the positive is empty",
        ),
        (
            [{"query": "a", "positive": ["b"]}, {"query": "c", "positive": []}],
            [],
            "line 2.*no relevant document",
        ),
        ([{"query": "a", "positive": "b"}, {"positive": "c"}], [], "line 2: the query is empty"),
        ([{"text": "a", "text_pair": "b", "label": "yes"}], [], "line 1: the score is 'yes'"),
        ([{"text": "a", "text_pair": "b", "label": 1}] * 2, [], "has the same score"),
        ([{"q": "a", "p": "b"}], [], "no column 'query'; it has 'q', 'p'.*data.columns.query"),
        ([{"query": "a", "positive": "b", "label": 0}], [], "data.columns.text_pair.*=positive"),
        ([], [], "has no examples"),
        (QUERIES, ["data.loss=cosent"], "has queries with documents"),
        (QUERIES, ["data.matryoshka=[32]"], "the vectors have 16 numbers"),
        (QUERIES, ["data.max_length=33"], "max_positions"),
        (
            QUERIES,
            ["data.hard_negatives=0", "batch.micro_size=1", "batch.global_size=1"],
            "a batch has one row",
        ),
        (
            [{"text": "a", "text_pair": "b", "label": n} for n in range(2)],
            ["data.query_prompt=a"],
            "is for queries",
        ),
    ],
)
def test_bad_input_is_named_before_training(rows, overrides, message, files, tmp_path):
    file = write_lines(tmp_path / "bad.jsonl", rows)
    given = settings(files, f"data.train.files={file}", f"run_dir={tmp_path}/run", *overrides)
    with pytest.raises(TrainError, match=message):
        check(given)
    if not overrides and rows:
        result = megalith("train", *given)
        assert result.exit_code == 2 and "bad.jsonl" in result.stderr and not (tmp_path / "run").exists()


def test_an_embedding_model_starts_other_tasks_with_their_own_heads(files, one_batch, tmp_path):
    start = shutil.copytree(one_batch.folder / "model", tmp_path / "start")
    run = tune(tmp_path / "run", files, f"init_from={start}", kind="classification", file="pairs.csv")
    head = models.read_config(run.folder / "model").head
    assert (head.kind, head.embedding, head.pooling) == ("regression", None, None)


def test_nemos_embedding_config_trains_nemos_model_on_nemos_loss(files, tmp_path):
    rows = [{"query": r["query"], "pos_doc": r["positive"], "neg_doc": r["negatives"]} for r in QUERIES]
    file = write_lines(tmp_path / "rows.jsonl", rows)
    words = [
        FIXTURES / "settings" / "megatron_bert_embedding.yaml",
        *(f"model.data.data_{part}={file}" for part in ("train", "validation")),
        *(f"model.tokenizer.type={files}/bert", f"exp_manager.explicit_log_dir={tmp_path}/run"),
        *(f"restore_from_path={files}/bert", "model.hidden_dropout=0", "model.layernorm_epsilon=1e-5"),
        "+model.attention_dropout=0",
    ]
    train(words)
    model = models.load_model(files / "bert")
    expected = contrastive(
        lambda text: plain_vector(model, text), (16,), 0.02, False, 1, ("query: ", "passage: ")
    )
    assert Run(tmp_path / "run").column("loss")[0] == pytest.approx(expected.item(), rel=1e-4)
    with pytest.raises(TrainError, match="global_inbatch_negatives=False is not supported"):
        load_settings([*words, "model.global_inbatch_negatives=false"])
