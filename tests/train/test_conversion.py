"""`megalith convert`, and the archives that a run writes."""

import json
import re

import pytest
import torch
import transformers

from megalith.models import load_model, read_weights, save_model
from megalith.tokenize import load_tokenizer
from megalith.train import Predictor, TrainError, convert
from tests.models import nemo, tiny
from tests.models.exports import largest_difference, load_in_transformers
from tests.support import ROOT, hub, megalith
from tests.tokenize.conftest import trained as trained_tokenizer
from tests.train.runs import VOCAB

TEXT = "The Café's  1,234 naïve tokens (aren't they?) <extra_id_3> 中文"
TP2_PP2 = "hardware.devices=4 parallel.tensor=2 parallel.pipeline=2 duration.steps=2 validation.batches=0"
GATED = "model.norm=rmsnorm model.gated=true model.bias=false"
FAMILIES = {
    "Bert": ("hdf5", "model.norm_position=post model.activation=gelu"),
    "MegatronBert": ("bert", "model.activation=gelu"),
    "GPT2": ("gpt", ""),
    "Llama": ("gpt", f"{GATED} model.positions=rotary model.activation=silu model.tie_embeddings=false"),
    "T5": ("pairs", f"{GATED} model.positions=relative model.max_positions=512 model.output_bias=false"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_trained_on_four_ranks_leaves_for_transformers_and_nemo(run, tmp_path, family):
    kind, settings = FAMILIES[family]
    archive, folder = tmp_path / "out" / "model.nemo", tmp_path / "out" / "hf"
    trained = run(
        kind,
        *settings.split(),
        *TP2_PP2.split(),
        "validation.test_batches=0",
        f"checkpoint.nemo_path={archive}",
    )
    torch.testing.assert_close(dict(read_weights(archive)), trained.weights, rtol=0, atol=0)

    assert megalith("convert", trained.folder, folder, "--to", "hf").exit_code == 0
    peer = load_in_transformers(folder)
    assert type(peer).__name__.startswith(family)
    assert largest_difference(load_model(trained.folder / "model"), peer) < 1e-5
    if kind == "hdf5":
        return
    # It frames a text as training did, which for these GPTs is not with BERT's [CLS] and [SEP].
    text = "the [MASK] river"
    predictor = Predictor(trained.folder)
    assert transformers.AutoTokenizer.from_pretrained(folder)(
        text
    ).input_ids == predictor._opened.prompts.build(predictor.tokenizer.encode(text, allow_special=True))
    assert Predictor(archive).predict([text]) == predictor.predict([text])


@pytest.mark.parametrize(("name", "data"), [("bert-small", "sentences"), ("gpt-small", "documents")])
def test_a_newcomers_models_leave_as_check_says(corpus, tmp_path, name, data):
    settings = [
        ROOT / "configs" / f"{name}.yaml",
        f"tokenizer.source={VOCAB}",
        f"data.prefixes={corpus / data}",
    ]
    settings += [
        f"run_dir={tmp_path}/run",
        "duration.steps=2",
        "validation.batches=0",
        "log.tensorboard=false",
    ]
    said = megalith("check", *settings).stdout
    assert megalith("train", *settings).exit_code == 0
    assert megalith("convert", tmp_path / "run", tmp_path / "hf", "--to", "hf").exit_code == 0
    peer, predictor = load_in_transformers(tmp_path / "hf"), Predictor(tmp_path / "run")
    assert re.search(f"To Hugging Face +as {type(peer).__name__}", said)
    assert largest_difference(predictor.model, peer) < 1e-5
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(TEXT).input_ids
    assert ids == predictor._opened.prompts.build(predictor.tokenizer.encode(TEXT))


@pytest.mark.parametrize("has_jieba", [True, False])
def test_transformers_refuses_an_export_without_a_tokenizer(tmp_path, has_jieba):
    model = tiny.model("gpt", vocab_size=400)
    save_model(model.config, model.state_dict(), tmp_path / "ours")
    if has_jieba:
        trained_tokenizer("JiebaBPETokenizer").save(tmp_path / "ours")
    assert (
        "without a tokenizer" in megalith("convert", tmp_path / "ours", tmp_path / "hf", "--to", "hf").stderr
    )
    with pytest.raises(ValueError, match="backend tokenizer"):
        transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")


def test_always_save_nemo_has_an_archive_before_the_run_ends(run, tmp_path):
    settings = ("checkpoint.save_nemo=always", "checkpoint.nemo_name=small", "duration.pause_every=3")
    paused = run("gpt", *settings, name="run")
    archive = paused.folder / "checkpoints" / "small.nemo"
    convert(paused.folder, tmp_path / "paused")
    torch.testing.assert_close(
        dict(read_weights(archive)), dict(read_weights(tmp_path / "paused")), rtol=0, atol=0
    )
    finished = run("gpt", *settings, name="run")
    torch.testing.assert_close(dict(read_weights(archive)), finished.weights, rtol=0, atol=0)


def test_an_archive_that_cannot_be_written_stops_the_run_before_it_starts(run, tmp_path, corpus):
    with pytest.raises(TrainError, match=r"checkpoint.save_nemo asks for a .nemo archive.*moe is set"):
        run("moe", "checkpoint.save_nemo=at_end")
    with pytest.raises(TrainError, match="where no file can be written"):
        run("gpt", f"checkpoint.nemo_path={corpus}/train.src/model.nemo")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_t5_small_goes_in_and_out(tmp_path):
    name = hub("google-t5/t5-small")
    convert(name, tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "hf", to="hf")
    original, exported = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
        load_in_transformers(tmp_path / "hf"),
    )
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(TEXT, return_tensors="pt").input_ids
    assert ids[0].tolist() == transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    with torch.no_grad():
        assert exported(ids, labels=ids).logits.equal(original(ids, labels=ids).logits)


def test_it_says_what_was_carried_over_and_trims_padding(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]))
    tokenizer = {"tokenizer_type": "BertWordPieceLowerCase", "vocab_file": "/another/machine/vocab.txt"}
    old = nemo.write_megatron(tmp_path / "old", "bert", 2, 2, **tokenizer)
    said = megalith("convert", old, tmp_path / "new").stderr
    assert "a Megatron-LM checkpoint (tensor-parallel size 2, pipeline stages 2)" in said
    assert (
        "Carried over: its weights and tokenizer. Not carried over: 20 rows of vocabulary padding, " in said
    )
    assert (
        "optimizer state, learning-rate schedule and data position (step 100, 800 samples consumed)" in said
    )
    assert load_model(tmp_path / "new").config.vocab_size == load_tokenizer(tmp_path / "new").vocab_size == 12
    assert (
        megalith("predict", old, "--text", "a [MASK]").stdout
        == f"{Predictor(tmp_path / 'new').predict(['a [MASK]'])[0]}\n"
    )


def test_a_model_without_its_tokenizer_is_converted_with_a_warning(tmp_path):
    path = nemo.write_lightning(tmp_path, "gpt", 2)
    (tmp_path / "hparams.yaml").rename(tmp_path / "other.yaml")
    assert "--hparams" in megalith("convert", path, tmp_path / "new").stderr
    said = megalith("convert", path, tmp_path / "new", "--hparams", tmp_path / "other.yaml").stderr
    assert "written without a tokenizer, and keeps any padding" in said
    nemo.assert_gives_nemos_logits(load_model(tmp_path / "new"), "gpt")

    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", *"abcdefg"]))
    options = ("--hparams", tmp_path / "other.yaml", "--tokenizer", tmp_path / "vocab.txt")
    row = megalith("predict", path, *options, "--input", "-", stdin="a b\n").stdout
    assert json.loads(row)["input"] == "a b"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.nemo model.nemo", "exists already"),
        ("model.nemo .", "exists already"),
        ("model.nemo new --to nemo", "ends in .nemo"),
        ("model.nemo new --to hf", "T5 cannot express this model: positions is learned"),
        ("model.nemo new --tokenizer vocab.txt", "tokenizer has 43 tokens, and the model 32"),
        ("model.nemo new --hparams absent.yaml", "absent.yaml does not exist"),
        ("cut.nemo new", "cut.nemo is cut short"),
        ("absent.ckpt new", "absent.ckpt does not exist"),
    ],
)
def test_mistakes_get_one_message_and_leave_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cut.nemo").write_bytes(nemo.write_nemo(tmp_path, "t5").read_bytes()[:9000])
    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", *map(str, range(40))]))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = megalith("convert", *arguments.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
