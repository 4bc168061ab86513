"""Validation leaves out what the run trains on, and gives each corpus a loss. `check` finds a suite in the corpus."""

import itertools
import json

import numpy as np
import pytest

from megalith.indexed_data import IndexedDataset, IndexedDatasetWriter, merge_datasets
from megalith.tokenize import build_tokenizer
from megalith.train import TrainError, check, train
from tests.train.runs import VOCAB

WHOLE_PASS = ("validation.batches=null", "validation.test_batches=0", "duration.steps=1")


def documents_of(prefix):
    dataset = IndexedDataset(prefix)
    bounds = dataset.document_index.tolist()
    return [[dataset[n] for n in range(start, stop)] for start, stop in itertools.pairwise(bounds)]


def write(prefix, documents):
    with IndexedDatasetWriter(prefix, dtype=np.uint16) as writer:
        for document in documents:
            writer.add_document(document)
    return prefix


@pytest.mark.parametrize(("kind", "name"), [("gpt", "sentences"), ("bert", "sentences"), ("t5", "documents")])
def test_leaked_documents_are_left_out_and_training_stays_the_same(
    run, configs, corpus, tmp_path, kind, name
):
    documents = documents_of(corpus / name)
    training, clean = documents[:80], documents[80:92]
    leaky = [*training[:3], *clean[:5], *training[70:75], *clean[5:]]
    split = [f"data.prefixes={write(tmp_path / 'all', training + leaky)}", "data.split=80,20", *WHOLE_PASS]
    apart = [f"data.prefixes={write(tmp_path / 'training', training)}", "data.split=1", *WHOLE_PASS]
    expected = run(kind, *apart, f"data.validation_prefixes={write(tmp_path / 'clean', clean)}")
    found, allowed = run(kind, *split), run(kind, *split, "data.allow_overlap=true")
    assert found.column("val_loss") == expected.column("val_loss") != allowed.column("val_loss")
    assert found.column("loss") == allowed.column("loss")
    own = [*apart, f"data.validation_prefixes={write(tmp_path / 'leaky', leaky)}"]
    for settings in (split, own):
        assert "8 of the 20 validation documents (40.0%) are duplicates" in check([configs[kind], *settings])


def test_a_run_whose_validation_part_has_all_leaked_has_no_validation_loss(configs, corpus, tmp_path, caplog):
    repeated = write(tmp_path / "repeated", documents_of(corpus / "documents")[:10] * 10)
    result = train(
        [configs["gpt"], f"data.prefixes={repeated}", "duration.steps=1", f"run_dir={tmp_path}/run"]
    )
    assert (result["step"], result["val_loss"]) == (1, None)
    assert "so the run has no validation" in caplog.text


def test_a_merged_dataset_needs_consent_and_a_begun_run_goes_on(run, configs, corpus, tmp_path):
    merge_datasets([corpus / "other", corpus / "documents"], tmp_path / "merged")
    own = [f"data.prefixes={tmp_path}/merged", f"data.validation_prefixes={corpus}/documents", "data.split=1"]
    with pytest.raises(TrainError, match=r"documents in data.validation_prefixes is contained in .*\(100%"):
        check([configs["gpt"], *own])
    # Those documents are the test's then, and not trained on.
    check([configs["gpt"], *own, "data.split=1,0,2"])
    run("gpt", *own, "data.allow_overlap=true", "duration.pause_every=3", name="run")
    assert run("gpt", *own, name="run").steps_with("loss") == [1, 2, 3, 4]


def test_each_corpus_has_the_loss_that_it_would_have_alone(run, corpus, tmp_path):
    documents = documents_of(corpus / "documents")
    prefixes = [
        write(tmp_path / name, part)
        for name, part in (("a/web", documents[80:110]), ("b/web", documents[110:]))
    ]
    common = [f"data.prefixes={write(tmp_path / 'training', documents[:80])}", "data.split=1", *WHOLE_PASS]
    alone = [
        run("gpt", *common, f"data.validation_prefixes={prefix}").column("val_loss")[0] for prefix in prefixes
    ]
    both = [*common, f"data.validation_prefixes={[*map(str, prefixes)]}"]
    (row,) = [row for row in run("gpt", *both, "checkpoint.monitor=val_loss_b_web").rows if "val_loss" in row]
    assert [row["val_loss_a_web"], row["val_loss_b_web"]] == pytest.approx(alone, rel=1e-6)
    labels = [IndexedDataset(prefix).num_tokens - 1 for prefix in prefixes]
    assert row["val_loss"] == pytest.approx(np.average(alone, weights=labels), rel=1e-6)

    # One batch does not reach the third corpus, which is still scored, but apart.
    three = [
        *common,
        f"data.validation_prefixes={[*map(str, prefixes), str(corpus / 'other')]}",
        "validation.batches=1",
    ]
    rare, absent = (
        run("gpt", *three, f"data.validation_weights=[999,2,{weight}]").rows[-1] for weight in (1, 0)
    )
    assert rare["val_loss"] == absent["val_loss"] and rare["val_loss_other"] > 0


def test_check_counts_the_rows_of_a_suite_that_are_in_the_training_data(configs, corpus, tmp_path):
    tokenizer = build_tokenizer("BertWordPieceLowerCase", vocab_file=VOCAB)
    documents = [ids[:-1] for (ids,) in documents_of(corpus / "documents") if len(ids) > 20]
    seen = [f"Question: {tokenizer.decode(ids[2:18])}\nAnswer:" for ids in documents[:3]]
    unseen = [tokenizer.decode(ids[::-1][:16]) for ids in documents[:4]]
    rows = [{"question": text, "choices": ["the", "a"], "answer": 0} for text in [*seen, *unseen, "the the"]]
    (tmp_path / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    text = check([configs["gpt"], f"validation.suites=[{{name: quiz, files: {tmp_path}/quiz.jsonl}}]"])
    assert "Contamination of the suite quiz: 3 of the 8 rows" in text
    assert "42.9% of its 8-grams. 1 rows are too short" in text
