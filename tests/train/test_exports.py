"""What `convert` and a run's export keep, say and refuse."""

import json

import pytest
import torch
import transformers

from megalith import models
from megalith.train import TrainError, convert
from tests.support import megalith
from tests.tokenize.conftest import trained as trained_tokenizer
from tests.train.runs import VOCAB


@pytest.mark.parametrize(
    ("name", "to"),
    [
        ("m.gguf", None),
        ("m.Q4.GGUF", "hf"),
        ("m.onnx", "hf"),
        ("m.safetensors", None),
        ("m.hf", None),
        ("m.tar.gz", "peft"),
    ],
)
def test_a_name_that_promises_another_format_is_refused(baseline, tmp_path, name, to):
    with pytest.raises(TrainError, match=f"{name} is a name for"):
        convert(baseline("gpt").folder, tmp_path / name, to=to)
    assert not any(tmp_path.iterdir())


def test_a_name_may_have_other_dots(baseline, tmp_path):
    convert(baseline("gpt").folder, tmp_path / "gpt-1.3b")
    convert(baseline("gpt").folder, tmp_path / "gpt.hf", to="hf")
    assert [models.read_config(tmp_path / name).family for name in ("gpt-1.3b", "gpt.hf")] == ["gpt", "gpt"]


def test_a_run_keeps_a_pooler_and_names_what_it_does_not_use(run, tmp_path, caplog):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    config = transformers.BertConfig(max_position_embeddings=32, vocab_size=70, **sizes)
    base = transformers.BertModel(config)
    base.save_pretrained(tmp_path / "base")
    result = run(
        "bert", f"init_from={tmp_path}/base", "duration.steps=1", "hardware.devices=2", "parallel.pipeline=2"
    )
    assert "does not use" not in caplog.text
    convert(result.folder, tmp_path / "out", to="hf")
    pooler = transformers.AutoModel.from_pretrained(tmp_path / "out").pooler
    torch.testing.assert_close(pooler.state_dict(), base.pooler.state_dict(), rtol=0, atol=0)

    transformers.BertForTokenClassification(config).save_pretrained(tmp_path / "tagger")
    run("bert", f"init_from={tmp_path}/tagger", "duration.steps=1")
    assert "will not export them: classifier.bias, classifier.weight." in caplog.text


def test_convert_names_what_it_leaves_out(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForQuestionAnswering(config := transformers.BertConfig(vocab_size=70, **sizes))
    model.bert.pooler = transformers.BertModel(config).pooler
    model.save_pretrained(tmp_path / "in")
    result = megalith("convert", tmp_path / "in", tmp_path / "out", "--tokenizer", VOCAB)
    assert "left out: bert.pooler.dense.bias, bert.pooler.dense.weight." in result.stderr


@torch.no_grad()
def test_transformers_runs_a_gpt_classifier_on_a_batch(tmp_path):
    tokenizer = trained_tokenizer("GPT2BPETokenizer")
    head = models.HeadConfig(kind="classification", labels=("a", "b"))
    config = models.GptConfig(
        num_layers=1, hidden_size=8, num_heads=2, vocab_size=tokenizer.vocab_size, init_std=0.5, head=head
    )
    model = models.build_model(config).eval()
    models.save_model(config, model.state_dict(), tmp_path / "ours")
    tokenizer.save(tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "hf", to="hf")
    pad = json.loads((tmp_path / "hf/config.json").read_text())["pad_token_id"]
    assert tokenizer.pad_id is None and pad == tokenizer.eos_id

    tokens, lengths = torch.tensor([[5, 6, 7], [8, pad, pad]]), torch.tensor([3, 1])
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "hf")
    last = model.hidden_states(tokens, lengths)[[0, 1], lengths - 1]
    torch.testing.assert_close(peer(tokens, attention_mask=tokens != pad).logits, model.head.output(last))


def test_a_run_that_drops_the_sentence_head_keeps_its_pooler(run, baseline):
    base = baseline("bert")
    result = run("bert", f"init_from={base.folder}", "model.sentence_head_layers=0", "duration.steps=1")
    assert result.weights["pooler.weight"].equal(base.weights["sentence_head.layers.0.weight"])
