"""`megalith test` on an encoder's masked tokens, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from megalith.indexed_data import IndexedDatasetWriter
from megalith.tokenize import load_tokenizer
from megalith.train import TrainError, convert, evaluate
from megalith.train.tasks.pretraining.masked_tokens import fixed_mask
from tests.train.labelled import WORDS, write_lines
from tests.train.runs import layout

TEXTS = [" ".join(WORDS[start % 7 : stop]) for start, stop in enumerate([30, 9, 3, 22, 14, 30, 28])]


@pytest.fixture(scope="module")
def model(baseline):
    return baseline("bert", "duration.steps=12").folder


@torch.no_grad()
def test_the_scores_are_transformers_at_the_same_masks(model, tmp_path):
    convert(model, tmp_path / "hf", to="hf")
    peer, tokenizer = (
        transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "hf"),
        load_tokenizer(model / "model"),
    )
    losses, hits = [], []
    for ids in map(np.array, tokenizer.encode_batch(TEXTS)):
        is_masked = fixed_mask(ids)
        assert is_masked.sum() == max(1, round(0.15 * len(ids)))
        for start in range(0, len(ids), 10):
            own, mask = ids[start : start + 10], is_masked[start : start + 10]
            row = [tokenizer.cls_id, *np.where(mask, tokenizer.mask_id, own), tokenizer.sep_id]
            log_probs = peer(torch.tensor([row])).logits[0, 1:-1].log_softmax(1)[mask]
            losses += (-log_probs[range(mask.sum()), own[mask]]).tolist()
            hits += (log_probs.argmax(1).numpy() == own[mask]).tolist()
    expected = {"loss": np.mean(losses), "accuracy": np.mean(hits), "total": len(losses), "documents": 7}

    table = write_lines(tmp_path / "texts.jsonl", [{"text": text} for text in ["", *reversed(TEXTS)]])
    with IndexedDatasetWriter(tmp_path / "stored", vocab_size=tokenizer.vocab_size) as writer:
        for ids in tokenizer.encode_batch(TEXTS):
            writer.add_document([[*ids, tokenizer.eod_id]])
    for file, batch_size in ((table, None), (tmp_path / "stored", 3)):
        assert evaluate(model, file, window=12, batch_size=batch_size) == pytest.approx(expected, rel=1e-5)


def test_accuracy_counts_the_first_guesses(model, tmp_path):
    convert(model, tmp_path / "hf", to="hf")
    peer = transformers.AutoModelForPreTraining.from_pretrained(tmp_path / "hf")
    peer.cls.predictions.bias.data[load_tokenizer(model / "model").encode(WORDS[0])] = 100
    peer.save_pretrained(tmp_path / "hf")
    file = write_lines(tmp_path / "texts.jsonl", [{"text": word} for word in (*WORDS[:3], WORDS[0])])
    assert evaluate(tmp_path / "hf", file)["accuracy"] == 0.5


def test_the_masks_never_change():
    assert np.flatnonzero(fixed_mask(np.arange(20))).tolist() == [5, 10, 18]


def test_a_file_without_text_is_refused(model, tmp_path):
    (tmp_path / "blank.txt").write_text("\n \n")
    with pytest.raises(TrainError, match=r"blank\.txt: there is no text to score"):
        evaluate(model, tmp_path / "blank.txt")


@pytest.mark.parametrize("ranks", ["1", pytest.param("4 tensor=2 pipeline=2", marks=pytest.mark.slow)])
def test_a_run_logs_the_same_scores_as_a_suite(run, tmp_path_factory, ranks):
    file = write_lines(tmp_path_factory.mktemp("suite") / "texts.jsonl", [{"text": text} for text in TEXTS])
    trained = run("bert", f"validation.suites=[{{name: own, files: {file}}}]", *layout(ranks))
    assert trained.column("validation_own_loss") == pytest.approx(
        [evaluate(trained.folder, file)["loss"]], rel=1e-4
    )
