"""Compares an exported folder, as transformers loads it, with our model."""

import json

import torch
import transformers


def load_in_transformers(folder):
    """By the Auto class of its kind, and with no weight left over or missing."""
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    autos = {"PreTraining": "PreTraining", "MaskedLM": "MaskedLM", "Generation": "Seq2SeqLM"}
    autos |= {"BertModel": ""}
    autos |= {task: task for task in ("SequenceClassification", "TokenClassification", "QuestionAnswering")}
    kind = next((auto for ending, auto in autos.items() if architecture.endswith(ending)), "CausalLM")
    peer, report = getattr(transformers, f"AutoModelFor{kind}" if kind else "AutoModel").from_pretrained(
        folder, output_loading_info=True
    )
    assert type(peer).__name__ == architecture
    assert not any(report.values()), report
    return peer


@torch.no_grad()
def largest_difference(model, peer):
    """Between their logits on random tokens, relative to the largest logit."""
    tokens = torch.randint(model.config.vocab_size, (2, 7), generator=torch.Generator().manual_seed(0))
    if model.config.family == "t5":
        ours, theirs = model.logits(tokens, tokens.flip(1)), peer(tokens, decoder_input_ids=tokens.flip(1))
    elif model.config.family == "bert":
        ours, theirs = model.logits(tokens, token_types=tokens % 2), peer(tokens, token_type_ids=tokens % 2)
    else:
        ours, theirs = model.logits(tokens), peer(tokens)
    return float((ours - theirs[0]).abs().max() / ours.abs().max())
