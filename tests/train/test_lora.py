"""LoRA: peft's gradients, the same run on every layout, shared frozen weights, and adapters both ways."""

import shutil

import pytest
import torch
import transformers

from megalith import models
from megalith.parallel import SavedTensors
from megalith.train import TrainError, convert
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.config.lora import LoraConfig
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.model.transforms.lora import AdaptedLinear, Lora
from tests.train.runs import CALM_ADAM, assert_other_losses, assert_same_run, before_step, layout

peft = pytest.importorskip("peft")

LORA = ("lora.rank=2", "lora.alpha=6", CALM_ADAM)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 30}
DECODER = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2, "initializer_range": 0.2}
ENCODER = SIZES | {"intermediate_size": 24, "initializer_range": 0.2}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4, "vocab_size": 30}
TOKENS = torch.arange(3, 17).view(2, 7)


@pytest.mark.parametrize(("dropout", "side"), [(0, "input"), (0.5, "input"), (0.5, "output")])
def test_the_layer_has_autograds_gradients(dropout, side):
    config = LoraConfig(rank=2, alpha=6, dropout=dropout, dropout_on=side)
    layer, x = AdaptedLinear(torch.nn.Linear(5, 3), config, seed=0), torch.randn(4, 5, requires_grad=True)
    a, b = layer.lora_a, torch.nn.init.normal_(layer.lora_b)
    torch.manual_seed(0)
    actual = layer(x)
    torch.manual_seed(0)
    update = layer.dropout(x) @ a.T @ b.T if side == "input" else layer.dropout(x @ a.T @ b.T)
    expected = x @ layer.weight.T + layer.bias + 3 * update
    torch.testing.assert_close(
        *[(y, *torch.autograd.grad(y.square().sum(), (x, a, b))) for y in (actual, expected)]
    )


@pytest.mark.parametrize(
    ("init", "theirs"),
    [
        ("uniform", lambda a: torch.nn.init.kaiming_uniform_(a, a=5**0.5)),
        ("xavier", torch.nn.init.xavier_normal_),
        ("normal", lambda a: a.normal_(std=0.2)),
    ],
)
def test_the_first_factor_starts_as_named(init, theirs):
    a = AdaptedLinear(torch.nn.Linear(400, 3), LoraConfig(rank=100, init=init), seed=0).lora_a.detach()
    assert a.std().item() == pytest.approx(theirs(torch.empty_like(a)).std().item(), rel=0.03)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "split"),
    [
        pytest.param("gpt", "4 tensor=2 sequence=true sharding=full memory.recompute=full", marks=slow),
        ("t5", "2 tensor=2"),
        pytest.param("bert", "4 tensor=2 sequence=true pipeline=2", marks=slow),
        pytest.param("moe", "4 tensor=2 expert=2 sharding=optimizer", marks=slow),
        pytest.param(
            "gpt", "4 pipeline=2 context=2 sharding=gradients memory.recompute=selective", marks=slow
        ),
        pytest.param("pairs", "2 tensor=2 sequence=true", marks=slow),
    ],
)
def test_every_layout_gives_the_same_run(run, baseline, kind, split):
    assert_same_run(run(kind, *LORA, *layout(split)), baseline(kind, *LORA), 2e-5)


@slow
def test_half_weights_and_the_compiler(run, baseline):
    half = ("precision.dtype=bf16", "precision.half_weights=true", "hardware.devices=2", "parallel.tensor=2")
    assert_same_run(run("gpt", *LORA, *half), baseline("gpt", *LORA), 0.03)
    assert_same_run(run("gpt", *LORA, "precision.dtype=bf16"), baseline("gpt", *LORA), 0.03)
    compiled = ("hardware.compile=true", "hardware.compile_backend=aot_eager")
    assert_same_run(run("gpt", *LORA, *compiled), baseline("gpt", *LORA), 2e-5)


def test_split_layers_take_dropout_on_their_output(run, baseline):
    dropping = run(
        "gpt", *LORA, "lora.dropout=0.3", "lora.dropout_on=output", *layout("2 tensor=2 sequence=true")
    )
    assert_other_losses(dropping, baseline("gpt", *LORA))
    assert dropping.column("loss")[0] == pytest.approx(baseline("gpt", *LORA).column("loss")[0])


def test_only_the_targets_change(run, baseline):
    whole = baseline("gpt", *LORA)
    start = models.initial_weights(models.read_config(whole.folder / "model"), seed=1234)
    some = run("gpt", *LORA, "lora.targets=[attention_qkv,mlp_out]")
    for result, layers in ((whole, {"qkv", "output", "up", "down"}), (some, {"qkv", "down"})):
        changes = {name: weight - start[name] for name, weight in result.weights.items()}
        changed = {name: change for name, change in changes.items() if change.any()}
        assert {name.split(".", 4)[-1] for name in changed} == {f"{layer}.weight" for layer in layers}
        assert {int(torch.linalg.matrix_rank(change, atol=1e-6)) for change in changed.values()} == {2}
    saved = SavedTensors(whole.folder / "checkpoints/step=4", "optimizer.")
    assert saved and all(".lora_" in name for name in saved)


def test_checkpoints_share_the_frozen_weights_and_open_alone(run, baseline, refusal, tmp_path):
    dropping = (*LORA, "lora.dropout=0.3", "checkpoint.every=1")
    paused = run("gpt", *dropping, "duration.pause_every=2", name="run")
    assert "lora.rank was 2 and is 3" in refusal("gpt", *dropping, "lora.rank=3")
    resumed = run("gpt", *dropping, name="run")
    assert_same_run(resumed, baseline("gpt", *dropping))
    assert_other_losses(resumed, baseline("gpt", *LORA))
    files = list(paused.folder.glob("checkpoints/*/frozen/*.distcp"))
    assert len(files) > 2 and len({file.stat().st_ino for file in files}) == 1
    alone = shutil.copytree(paused.folder / "checkpoints/step=4", tmp_path / "alone")
    weights = resumed.weights
    shutil.rmtree(paused.folder)
    torch.testing.assert_close(dict(Pretrained(alone).weights()), weights)
    (alone / "frozen/__0_0.distcp").write_bytes(b"")
    with pytest.raises(TrainError, match=r"frozen/__0_0\.distcp differs"):
        Pretrained(alone).weights()


def test_harmed_frozen_weights_are_written_again(run, baseline, tmp_path):
    def harm():
        for file in tmp_path.glob("run/checkpoints/*/frozen/*.distcp"):
            file.write_bytes(b"")

    with before_step(3, harm):
        result = run("gpt", *LORA, "checkpoint.every=2", "checkpoint.background=false", name="run")
    assert_same_run(result, baseline("gpt", *LORA))


def saved(model, folder):
    model.save_pretrained(folder)
    return model.eval()


def their_logits(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, **more)[0]


def test_a_run_becomes_an_adapter_that_peft_loads(run, baseline, tmp_path):
    convert(baseline("gpt").folder, tmp_path / "base", to="hf")
    result = run("gpt", *LORA, f"init_from={tmp_path}/base", name="run")
    convert(result.folder, tmp_path / "hf", to="hf")
    expected = their_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"))
    for name in ("model", "checkpoints/step=4"):
        convert(result.folder / name, adapter := tmp_path / name.replace("/", "-"), to="peft")
        torch.testing.assert_close(
            their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter)), expected
        )
    torch.testing.assert_close(dict(Pretrained(adapter).weights()), result.weights)
    with pytest.raises(TrainError, match="has no adapter to write"):
        convert(baseline("gpt").folder, tmp_path / "none", to="peft")


@pytest.mark.parametrize(
    ("base", "settings", "head", "task"),
    [
        ("Llama", DECODER, None, "CausalLM"),
        ("GPTNeoX", ENCODER | {"rotary_pct": 0.5}, "regression", "SequenceClassification"),
        ("T5", T5 | {"feed_forward_proj": "gated-gelu"}, None, "Seq2SeqLM"),
        ("Bert", ENCODER, "classification", "SequenceClassification"),
        ("Roberta", ENCODER, "classification", "SequenceClassification"),
        (
            "DistilBert",
            {"dim": 16, "n_layers": 1, "n_heads": 4, "hidden_dim": 24},
            "tagging",
            "TokenClassification",
        ),
    ],
)
def test_each_family_and_head_as_an_adapter(tmp_path, base, settings, head, task):
    auto = getattr(transformers, f"AutoModelFor{task}")
    pretraining = transformers.AutoModelForMaskedLM if "ert" in base else transformers.AutoModelForCausalLM
    saved(
        (pretraining if head else auto).from_config(getattr(transformers, f"{base}Config")(**settings)),
        tmp_path / "base",
    )
    config = models.read_config(tmp_path / "base")
    labels = () if head == "regression" else ("x", "y", "z")
    config = config.model_copy(update={"head": models.task_head(config, head, labels)} if head else {})
    model, lora = Blueprint(TransformerSpec(config)).model, Lora(LoraConfig(rank=2, alpha=6), seed=0)
    lora.change(model)
    trained = {name: torch.randn(p.shape) / 4 for name, p in model.named_parameters() if p.requires_grad}
    assert {name.partition(".")[0] for name in trained if ".lora_" not in name} == (
        {"head"} if head else set()
    )
    start = models.read_weights(tmp_path / "base")
    merged = lora.export(
        {name: trained[name] if name in trained else start[name] for name in model.state_dict()}
    )
    models.save_hf_model(config, merged, tmp_path / "merged", {"pad": 1})
    models.save_peft_adapter(
        config, merged, trained, tmp_path / "adapter", base=str(tmp_path / "base"), alpha=6
    )

    sizes = {"num_labels": len(labels) or 1, "pad_token_id": 1} if head else {}
    adapted = peft.PeftModel.from_pretrained(
        auto.from_pretrained(tmp_path / "base", **sizes), tmp_path / "adapter"
    )
    expected = their_logits(auto.from_pretrained(tmp_path / "merged"))
    torch.testing.assert_close(their_logits(adapted), expected, atol=1e-4, rtol=1e-4)
    if head:
        found = models.read_config(tmp_path / "adapter").head
        assert (found.kind, found.labels) == (head, labels)
    torch.testing.assert_close(dict(models.read_weights(tmp_path / "adapter")), dict(merged))


def test_lora_that_would_train_nothing_is_refused(refusal):
    assert "stay frozen; add attention" in refusal("moe", *LORA, "lora.targets=mlp", "model.moe.every=1")
