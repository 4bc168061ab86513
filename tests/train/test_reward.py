"""A reward model's export gives transformers the scores of training, `test` and `predict`."""

import json

import pytest
import torch
import transformers
from torch.nn import functional as F

from megalith.train import Predictor, TrainError, convert, evaluate
from tests.support import megalith
from tests.train.labelled import TINY, WORDS, read_lines, write_lines
from tests.train.preferences import HELD_OUT, PAIRS, tune, write_base
from tests.train.runs import assert_same_run, layout

REWARD = "data.kind=reward"
ENDS_WITH_EOS = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
ENDS_WITH_EOS += "{% if add_generation_prompt %}assistant: {% endif %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("reward"))


@pytest.fixture(scope="module")
def tuned(folder):
    return tune(folder, folder / "run", REWARD)


@torch.no_grad()
def their_scores(run, hf, tokenize):
    """[pairs, 2], from one padded batch."""
    convert(run.folder, hf, to="hf")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(hf)
    inputs = tokenize(transformers.AutoTokenizer.from_pretrained(hf), padding=True, return_tensors="pt")
    return model(**inputs).logits.view(-1, 2)


def assert_scores(run, file, scores, margin=0, center=0):
    leads = scores[:, 0] - scores[:, 1]
    loss = (center * scores.sum(1) ** 2 - F.logsigmoid(leads - margin)).mean()
    expected = {
        "loss": loss.item(),
        "accuracy": (leads > 0).float().mean().item(),
        "margin": leads.mean().item(),
    }
    logged = [run.column(name)[-1] for name in ("val_loss", "validation_accuracy", "validation_margin")]
    assert logged == pytest.approx([*expected.values()], abs=1e-5)
    assert evaluate(run.folder, file) == pytest.approx(expected | {"total": len(scores)}, abs=1e-5)
    rows = megalith("predict", run.folder, "--input", file).stdout.splitlines()
    torch.testing.assert_close(
        torch.tensor([json.loads(row)["pred"] for row in rows]), scores, rtol=0, atol=1e-5
    )


CHATS = [pair["prompt"] + pair[side] for pair in HELD_OUT for side in ("chosen", "rejected")]


def as_chats(tokenizer, **options):
    return tokenizer.apply_chat_template(CHATS, **options)


def test_a_gpt_learns_and_transformers_gives_its_scores(folder, tuned, tmp_path):
    scores = their_scores(tuned, tmp_path / "hf", as_chats)
    assert_scores(tuned, folder / "dev.jsonl", scores)
    assert tuned.column("val_loss")[0] < 0.5 < 0.7 < tuned.column("loss")[0]
    assert evaluate(tmp_path / "hf", folder / "dev.jsonl")["loss"] == pytest.approx(
        tuned.column("val_loss")[0]
    )

    chats = write_lines(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    for model, options in ((tuned.folder, []), (tmp_path / "hf", ["--chat"])):
        megalith("predict", model, "--input", chats, "--output", tmp_path / "scores.jsonl", *options)
        rows = read_lines(tmp_path / "scores.jsonl")
        assert [row["input"] for row in rows] == CHATS
        assert [row["pred"] for row in rows] == pytest.approx(scores.flatten().tolist(), abs=1e-5)
    question, reply = (message["content"] for message in CHATS[2])
    found = Predictor(tuned.folder).predict([CHATS[0], (question, reply)])
    assert found == pytest.approx(scores[:2, 0].tolist(), abs=1e-5)


def test_an_eos_that_pads_is_skipped_as_in_transformers_with_lora_margins_and_centring(tmp_path):
    write_base(tmp_path, ENDS_WITH_EOS)
    for name, pairs in (("train", PAIRS), ("dev", HELD_OUT)):
        write_lines(tmp_path / f"{name}.jsonl", [pair | {"margin": 0.5} for pair in pairs])
    run = tune(tmp_path, tmp_path / "run", REWARD, "lora.rank=2", "data.center_weight=0.1")
    assert_scores(run, tmp_path / "dev.jsonl", their_scores(run, tmp_path / "hf", as_chats), 0.5, 0.1)


def test_an_encoder_reads_a_prompt_and_its_answer_as_a_pair_of_texts(tmp_path):
    rows = [
        {"prompt": " ".join(WORDS[n : 3 * n + 1]), "chosen": WORDS[0], "rejected": " ".join(WORDS[1 : n + 2])}
        for n in range(6)
    ]
    for name in ("train", "dev"):
        write_lines(tmp_path / f"{name}.jsonl", rows)
    run = tune(tmp_path, tmp_path / "run", REWARD, "init_from=null", *TINY, "data.max_length=13")
    texts = zip(*((row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")), strict=True)

    def as_pairs(tokenizer, **options):
        return tokenizer(*map(list, texts), truncation=True, max_length=13, **options)

    assert_scores(run, tmp_path / "dev.jsonl", their_scores(run, tmp_path / "hf", as_pairs))


@pytest.mark.slow
@pytest.mark.parametrize("text", ["4 tensor=2 sharding=full", "4 context=2 pipeline=2"])
def test_a_layout_gives_the_run_of_one_process(folder, tuned, tmp_path, text):
    assert_same_run(tune(folder, tmp_path / "run", REWARD, *layout(text)), tuned, 1e-5)


def test_an_export_scores_pairs_and_not_their_input_column(tuned, tmp_path):
    convert(tuned.folder, tmp_path / "hf", to="hf")
    write_lines(
        file := tmp_path / "pairs.jsonl",
        [{"instruction": "a", "input": "b", "chosen": "Y", "rejected": "no"}],
    )
    ours, exported = (
        megalith("predict", one, "--input", file).stdout for one in (tuned.folder, tmp_path / "hf")
    )
    assert exported == ours and len(json.loads(ours)["pred"]) == 2


def test_preference_tuning_starts_from_a_reward_model_that_can_predict_tokens(folder, tuned, tmp_path):
    with pytest.raises(TrainError, match="regression head has replaced the layer that predicts tokens"):
        tune(folder, tmp_path / "refused", f"init_from={tuned.folder}")
    tied = transformers.AutoConfig.from_pretrained(folder / "base", tie_word_embeddings=True, num_labels=1)
    transformers.AutoModelForSequenceClassification.from_config(tied).save_pretrained(tmp_path / "tied")
    transformers.AutoTokenizer.from_pretrained(folder / "base").save_pretrained(tmp_path / "tied")
    run = tune(folder, tmp_path / "run", f"init_from={tmp_path}/tied")
    assert evaluate(run.folder, folder / "dev.jsonl")["loss"] == pytest.approx(
        run.column("val_loss")[0], abs=1e-5
    )
