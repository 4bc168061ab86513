"""`test` and `predict` with embedding models, and rerankers from training to prediction."""

import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn import functional as F

from megalith import models
from megalith.eval import Scorer, score_file
from megalith.train import Predictor, TrainError, check, convert, evaluate
from megalith.train.tasks.embedding import encoder, search
from tests.support import megalith
from tests.train import retrieval
from tests.train.labelled import WORDS, read_lines, write_lines, write_table
from tests.train.retrieval import PAIRS, QUERIES, TOKENIZER, plain_vector, settings, tune
from tests.train.runs import assert_same_run, layout

TEXTS = [row["positive"] for row in QUERIES]
EXTRA = [f"{first} {second}" for first in WORDS[:6] for second in WORDS[6:12]]
RANKING = ("ndcg@10", "mrr@10", "recall@10")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return retrieval.write_files(tmp_path_factory.mktemp("search"))


@pytest.fixture(scope="module")
def embedder(files):
    prompts = ("data.query_prompt='the '", "data.document_prompt='a '")
    return tune(files / "embedder", files, *prompts, f"data.test.files={files}/pairs.csv")


@pytest.fixture(scope="module")
def vector(embedder):
    model = models.load_model(embedder.folder / "model").requires_grad_(False)
    return lambda text: plain_vector(model, text)


@pytest.fixture(scope="module")
def reranker(files):
    return tune(files / "reranker", files, "data.shuffle=false", kind="reranking")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(encoder, "_TEXTS_AT_ONCE", 14)
    monkeypatch.setattr(search, "_DOCUMENTS_AT_ONCE", 6)
    monkeypatch.setattr(search, "_QUERIES_AT_ONCE", 8)


def test_retrieval_ranks_every_distinct_document_once(files, embedder, vector, small_chunks, tmp_path):
    corpus = write_table(
        tmp_path / "corpus.csv", ("id", "body"), *enumerate([*EXTRA, *TEXTS[:5], *EXTRA[:5]])
    )
    scores = evaluate(
        embedder.folder, files / "queries.jsonl", corpus=corpus, predictions=tmp_path / "rows.jsonl"
    )
    rows = read_lines(tmp_path / "rows.jsonl")
    assert [row["input"] for row in rows] == list(dict.fromkeys(row["query"] for row in QUERIES))
    assert rows[1]["label"] == [TEXTS[1], TEXTS[5]]
    documents = list({*TEXTS, *EXTRA, *(text for row in QUERIES for text in row["negatives"])})
    vectors = torch.stack([vector(f"a {text}") for text in documents])
    for row in rows:
        best = (vectors @ vector(f"the {row['input']}")).topk(10)
        assert row["pred"] == [documents[number] for number in best.indices]
        assert row["scores"] == pytest.approx(best.values.tolist(), abs=1e-5)
    again = score_file(tmp_path / "rows.jsonl", scorer=Scorer("ndcg@10"))
    assert scores == {key: again[key] for key in (*RANKING, "total")} and 0 < scores["ndcg@10"] < 1


def test_a_run_logs_the_scores_that_test_gives(files, embedder, reranker):
    for run, part, file, keys in (
        (embedder, "validation", "queries.jsonl", RANKING),
        (embedder, "test", "pairs.csv", ["spearman", "pearson"]),
        (reranker, "validation", "queries.jsonl", RANKING),
    ):
        scores = evaluate(run.folder, files / file)
        assert [run.column(f"{part}_{key}")[-1] for key in keys] == pytest.approx(
            [scores[key] for key in keys], abs=1e-5
        )


def test_similarity_needs_no_header_and_a_width_cuts_the_vectors(embedder, vector, tmp_path):
    file, rows = write_table(tmp_path / "sts.csv", *PAIRS), tmp_path / "rows.jsonl"
    scores = evaluate(embedder.folder, file, predictions=rows, width=5)
    cosines = [F.cosine_similarity(vector(a)[:5], vector(b)[:5], 0).item() for a, b, _ in PAIRS]
    assert [row["pred"] for row in read_lines(rows)] == pytest.approx(cosines, abs=1e-5)
    assert scores["pearson"] == pytest.approx(
        np.corrcoef(cosines, [pair[2] for pair in PAIRS])[0, 1], abs=1e-4
    )
    assert scores["spearman"] == score_file(rows, scorer=Scorer("spearman_corr_coef"))["spearman_corr_coef"]


def test_a_bad_first_score_does_not_make_negatives_of_the_others(embedder, tmp_path):
    file = write_table(tmp_path / "sts.csv", ("a", "the", "n/a"), *PAIRS)
    with pytest.raises(TrainError, match="line 1: the score is 'n/a'"):
        evaluate(embedder.folder, file, header=False)


def test_squads_json_gives_its_answerable_questions(embedder, tmp_path):
    asked = [
        {"question": "the", "answers": [{"text": "a"}]},
        {"question": "a", "answers": [], "is_impossible": True},
    ]
    (tmp_path / "squad.json").write_text(
        json.dumps({"data": [{"paragraphs": [{"context": TEXTS[0], "qas": asked}]}]})
    )
    assert evaluate(embedder.folder, tmp_path / "squad.json", metric="mrr@10") == {"mrr@10": 1, "total": 1}
    assert evaluate(embedder.folder, tmp_path / "squad.json") == dict.fromkeys((*RANKING, "total"), 1)


def test_vectors_are_the_same_in_every_format(embedder, vector, small_chunks, tmp_path):
    texts = [*TEXTS, "", 'a "quoted" é']
    (tmp_path / "texts.txt").write_text("\n".join(texts) + "\n")
    for name in ("out.jsonl", "out.npy", "out.parquet"):
        words = ("--input", tmp_path / "texts.txt", "--output", tmp_path / name, "--prompt", "document")
        assert megalith("predict", embedder.folder, *words).exit_code == 0
    array, rows = np.load(tmp_path / "out.npy"), read_lines(tmp_path / "out.jsonl")
    torch.testing.assert_close(torch.from_numpy(array), torch.stack([vector(f"a {text}") for text in texts]))
    for found in (rows, pq.read_table(tmp_path / "out.parquet").to_pylist()):
        assert [row["input"] for row in found] == texts
        assert np.array_equal(np.array([row["embedding"] for row in found], np.float32), array)
    Predictor(embedder.folder).write([], empty := io.BytesIO(), suffix=".npy")
    assert np.load(io.BytesIO(empty.getvalue())).shape == (0, 16)


def test_predict_gives_similarities_and_searches(files, embedder, vector, tmp_path, caplog):
    predictor = Predictor(embedder.folder)
    expected = [float(vector(first) @ vector(second)) for first, second, _ in PAIRS]
    assert predictor.predict(predictor.read(files / "pairs.csv")) == pytest.approx(expected, abs=1e-5)
    (tmp_path / "corpus.txt").write_text("\n".join(EXTRA))
    best = max(EXTRA, key=lambda text: vector(f"a {text}") @ vector(f"the {TEXTS[0]}"))
    lines = megalith(
        "predict", embedder.folder, "--text", TEXTS[0], "--corpus", tmp_path / "corpus.txt"
    ).stdout
    assert lines.splitlines()[0].endswith(f"  {best}") and len(lines.splitlines()) == 10
    assert (
        np.linalg.norm(predictor.predict("the", width=4)) == pytest.approx(1)
        and "none is used" in caplog.text
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict embedder --text a --prompt other", "no prompt of that name"),
        ("predict embedder --text a --width 17", "have 16 numbers"),
        ("test embedder --input pairs.csv --corpus pairs.csv", "has scored pairs"),
        ("test embedder --input pairs.csv queries.jsonl", "files of one kind"),
        ("test embedder --input queries.jsonl --corpus pairs.csv", "Give --corpus-column one of"),
        ("predict embedder --text a --corpus pairs.csv --corpus-column other", "no column 'other'"),
        ("predict embedder --text a --corpus-column other", "which is not given"),
        ("test embedder --input pairs.csv --metric ndcg@10", "are spearman, pearson"),
        ("test reranker --input queries.jsonl --corpus pairs.csv", "--corpus means nothing to a reranker"),
        (
            "test reranker --input queries.jsonl --column ignore=negatives",
            "no query in queries.jsonl has negatives",
        ),
        ("predict reranker --text a", "reads a pair of texts"),
        ("predict reranker --input queries.jsonl --output out.npy", "only an embedding model's vectors"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(words, message, files, embedder, reranker, monkeypatch):
    monkeypatch.chdir(files)
    result = megalith(*words.split())
    assert result.exit_code == 2 and message in result.stderr


def logits_in_transformers(folder, pairs):
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        *map(list, zip(*pairs, strict=True)), padding=True
    )
    return model(**inputs.convert_to_tensors("pt")).logits[:, 0].detach()


def test_a_reranker_learns_by_binary_cross_entropy_and_scores_by_the_sigmoid(files, reranker, tmp_path):
    convert(reranker.folder, tmp_path / "hf", to="hf")
    pairs = [(row["query"], text) for row in QUERIES for text in (row["positive"], *row["negatives"])][:8]
    logits = logits_in_transformers(tmp_path / "hf", pairs)
    labels = torch.tensor([1.0, 1, 0, 1, 0, 0, 1, 1])
    again = ("duration.steps=1", "data.shuffle=false", "checkpoint.enabled=false", f"init_from={tmp_path}/hf")
    run = tune(tmp_path / "run", files, *again, kind="reranking")
    assert run.column("loss") == pytest.approx(
        [F.binary_cross_entropy_with_logits(logits, labels).item()], rel=1e-5
    )
    predictor = Predictor(tmp_path / "hf")
    assert predictor.predict(pairs) == pytest.approx(logits.sigmoid().tolist(), abs=1e-6)
    ranked = predictor.rows(predictor.read(files / "queries.jsonl"))[2]
    assert ranked["pred"] == [pairs[3 + number][1] for number in logits[3:6].argsort(descending=True)]

    # Without the activation's key it is a regression model, which still ranks a file that has negatives.
    config = json.loads((tmp_path / "hf" / "config.json").read_text())
    del config["sentence_transformers"], config["sbert_ce_default_activation_function"]
    (tmp_path / "hf" / "config.json").write_text(json.dumps(config))
    assert Predictor(tmp_path / "hf").predict(pairs) == pytest.approx(logits.tolist(), abs=1e-5)
    assert evaluate(tmp_path / "hf", files / "queries.jsonl") == evaluate(
        reranker.folder, files / "queries.jsonl"
    )


@pytest.mark.slow
def test_two_ranks_and_a_suite_give_the_scores_of_one_process(files, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("\n".join(EXTRA))
    suite = f"validation.suites=[{{name: all, files: {files}/queries.jsonl, corpus: {corpus}}}]"
    run = tune(tmp_path / "run", files, suite, *layout("2 pipeline=2"))
    scores = evaluate(run.folder, files / "queries.jsonl", corpus=corpus)
    assert run.column("validation_all_ndcg@10") == pytest.approx([scores["ndcg@10"]])
    assert evaluate(run.folder, files / "queries.jsonl", corpus=corpus, devices=2) == scores


def test_a_reranker_is_the_same_on_two_ranks(files, reranker, tmp_path):
    run = tune(tmp_path, files, "data.shuffle=false", *layout("2 batch.micro_size=1"), kind="reranking")
    assert_same_run(run, reranker, 1e-4, ("val_loss", "validation_ndcg@10"))
    assert run.column("validation_ndcg@10") == pytest.approx(reranker.column("validation_ndcg@10"))


def test_a_reranker_that_scores_all_alike_ranks_the_positive_last(reranker, tmp_path):
    config, weights = models.read_config(reranker.folder / "model"), reranker.weights
    models.save_model(
        config, weights | {"head.output.weight": 0 * weights["head.output.weight"]}, tmp_path / "flat"
    )
    TOKENIZER.save(tmp_path / "flat")
    assert evaluate(tmp_path / "flat", write_lines(tmp_path / "one.jsonl", QUERIES[2:3]))["mrr@10"] == 1 / 3


def test_a_reranker_takes_scored_pairs_and_refuses_queries_without_negatives(files, tmp_path):
    run = tune(tmp_path / "run", files, kind="reranking", file="pairs.csv")
    assert run.column("validation_spearman") == pytest.approx(
        [evaluate(run.folder, files / "pairs.csv")["spearman"]]
    )
    assert "14 hard negatives" in check(settings(files, "data.hard_negatives=1", kind="reranking"))
    for override, message in (
        ("data.columns.ignore=negatives", "has negatives"),
        ("data.hard_negatives=0", "is 0"),
    ):
        with pytest.raises(TrainError, match=message):
            check(settings(files, override, kind="reranking"))


def test_predict_and_eval_take_the_files_and_the_names_that_test_does(files, embedder, tmp_path):
    predictor, sts, scored = Predictor(embedder.folder), tmp_path / "sts.csv", tmp_path / "scored.jsonl"
    write_table(sts, *PAIRS)
    assert predictor.read(sts) == predictor.read(sts, header=False) == [pair[:2] for pair in PAIRS]
    assert predictor.read(sts, columns={"text": "0"}) == [pair[0] for pair in PAIRS]
    questions = [{"id": text, "question": text, "answers": [{"text": "c"}]} for text in "ab"]
    squad = tmp_path / "squad.json"
    squad.write_text(json.dumps({"data": [{"paragraphs": [{"context": "c d", "qas": questions}]}]}))
    assert predictor.read(squad) == ["a", "b"] and predictor.read(squad, prompt="document") == ["c d"]

    spearman = evaluate(embedder.folder, sts, predictions=scored)["spearman"]
    again = json.loads(megalith("eval", scored, "--metric", "spearman", "--json").stdout)
    assert again["spearman_corr_coef"] == pytest.approx(spearman)
