"""A task's own loss, computed from a model's final states."""

import pytest
import torch
from torch.nn import functional as F

from megalith import models
from megalith.train import Objective, TransformerSpec


def plain_losses(hidden, weight, bias, labels, softmax, weights):
    return weights * F.cross_entropy(
        F.linear(hidden, weight, bias), labels, ignore_index=-1, reduction="none"
    )


class WeightedTokens(Objective):
    losses = ("weighted_loss",)
    fields = ("weights",)

    def prepare(self, batch, positions):
        return {"weights": batch["weights"][positions]}, {"weighted_loss": len(batch["weights"])}

    def __call__(self, states, inputs):
        self.sequences = states.sequences[states.labels >= 0]
        return {"weighted_loss": states.over_vocabulary(plain_losses, inputs["weights"]).sum()}


@pytest.mark.parametrize("config_class", [models.GptConfig, models.BertConfig, models.T5Config])
def test_an_objective_gets_the_states_and_its_inputs_at_the_labelled_positions(config_class):
    config = config_class(num_layers=1, hidden_size=16, num_heads=2, max_positions=8, vocab_size=11)
    random = torch.Generator().manual_seed(0)
    tokens, lengths = torch.randint(11, (3, 6), generator=random), torch.tensor([4, 6, 2])
    labels = tokens.masked_fill((torch.arange(6) >= lengths[:, None]) | (tokens % 3 == 0), -1)
    weights = torch.rand(3, 6, generator=random)
    batch = {"tokens": tokens, "lengths": lengths, "labels": labels, "weights": weights}
    batch |= {"decoder_tokens": tokens, "token_types": torch.zeros_like(tokens)}
    model, objective = models.build_model(config).eval(), WeightedTokens()

    inputs, counts, _ = TransformerSpec(config, objective).prepare(batch)
    found = model(**inputs, readout=objective)["weighted_loss"]

    logits = model.logits(tokens, *[tokens] * config.has_encoder * config.has_decoder, lengths)
    losses = F.cross_entropy(logits.mT, labels, ignore_index=-1, reduction="none")
    torch.testing.assert_close(found, (losses * weights).sum())
    assert counts["weighted_loss"] == 3 and "token_loss" not in counts
    assert objective.sequences.tolist() == (labels >= 0).nonzero()[:, 0].tolist()
