import pytest
import torch
from torch.nn import functional as F

from megalith.models import prepare_batch
from tests.models.nemo import fixture


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def test_bert_logits():
    model, case = fixture("bert")
    real = case["padding_mask"].bool()
    assert_close(
        model.logits(case["tokens"], real.sum(1), case["token_types"])[real], case["lm_logits"][real]
    )


def test_bert_losses():
    model, case = fixture("bert")
    labels = torch.tensor([[-1, 4, -1, -1, 9, 30], [7, -1, -1, 2, -1, -1]])
    batch = {
        "tokens": case["tokens"],
        "token_types": case["token_types"],
        "lengths": case["padding_mask"].sum(1),
        "labels": labels,
        "sentence_labels": torch.tensor([1, 0]),
    }
    inputs, counts = prepare_batch(model.config, batch)
    sums = model(**inputs)
    assert counts == {"token_loss": 5, "sentence_loss": 2}
    assert_close(sums["token_loss"] / 5, F.cross_entropy(case["lm_logits"].mT, labels, ignore_index=-1))
    assert_close(sums["sentence_loss"] / 2, F.cross_entropy(case["binary_logits"], batch["sentence_labels"]))


def test_gpt_logits():
    model, case = fixture("gpt")
    assert_close(model.logits(case["tokens"]), case["logits"])


@pytest.mark.parametrize("name", ["t5", "t5_hf_converted"])
def test_t5_logits(name):
    model, case = fixture(name)
    assert_close(model.logits(case["text_enc"], case["text_dec"], case["enc_mask"].sum(1)), case["logits"])
