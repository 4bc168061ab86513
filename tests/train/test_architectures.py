"""Gemma 3, DeepSeek-V3 and ModernBERT in training: on every layout, with LoRA, and from Megatron's flags."""

import math

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from megalith import models
from megalith.tokenize import load_tokenizer, with_special_tokens
from megalith.train import TrainError, convert, load_settings
from megalith.train.config.lora import LoraConfig
from megalith.train.model.specs.flops import step_flops, token_counts
from megalith.train.model.transforms.lora import Lora
from tests.models import tiny
from tests.models.test_transformers_parity import PEERS, twins
from tests.support import megalith
from tests.train.runs import CALM_ADAM, assert_same_run, layout
from tests.train.test_dialects import flags  # noqa: F401

_MODELS = {
    "gemma": (
        "gpt",
        "positions=rotary norm=rmsnorm1p gated=true bias=false qk_norm=true output_norms=true scale_embeddings=true "
        "num_kv_heads=2 head_size=6 attention_scale=0.5 window=5 window_pattern=LG local_rotary.base=20",
    ),
    "deepseek": (
        "moe",
        "positions=rotary norm=rmsnorm gated=true bias=false activation=silu qk_norm=true latent.query_rank=7 "
        "latent.kv_rank=5 latent.key_size=3 latent.rotary_size=4 latent.value_size=5 moe.num_experts=8 moe.top_k=2 "
        "moe.groups=4 moe.top_groups=2 moe.group_score_experts=2 moe.scores=sigmoid moe.bias_rate=0.05 "
        "moe.ffn_size=16 moe.shared_size=16",
    ),
    "modernbert": (
        "bert",
        "positions=rotary gated=true activation=gelu bias=false norm_bias=false head_bias=false first_norm=false "
        "embedding_norm=true token_types=0 sentence_head_layers=0 window=3 window_pattern=GL local_rotary.base=20",
    ),
}
LORA = ("lora.rank=2", "lora.alpha=6")


def settings(name, *more):
    kind, fields = _MODELS[name]
    short = ("duration.steps=3", "validation.batches=1", "validation.test_batches=0", "data.seq_length=23")
    return kind, *(f"model.{field}" for field in fields.split()), CALM_ADAM, *short, *more


_SPLIT_SEQUENCES = "2 tensor=2 sequence=true"
_LAYOUTS = [
    _SPLIT_SEQUENCES,
    "2 tensor=2",
    "4 tensor=2 sequence=true context=2 memory.recompute=selective",
    "4 pipeline=2 sharding=full memory.recompute=full batch.micro_size=2",
]
_QUICK = [*((name, _SPLIT_SEQUENCES, ()) for name in _MODELS), ("deepseek", _SPLIT_SEQUENCES, LORA)]
_CASES = [
    *((name, text, ()) for name in _MODELS for text in _LAYOUTS),
    *((name, _SPLIT_SEQUENCES, LORA) for name in _MODELS),
    ("deepseek", "2 tensor=2", LORA),
    ("deepseek", "4 tensor=2 expert=2 sharding=optimizer batch.micro_size=2", ()),
    ("deepseek", "2 tensor=2", ("optimizer.kind=muon",)),
]


@pytest.mark.parametrize(
    ("name", "text", "more"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case not in _QUICK)) for case in _CASES],
    ids=str,
)
def test_a_layout_matches_one_process(run, baseline, name, text, more):
    assert_same_run(run(*settings(name, *more), *layout(text)), baseline(*settings(name, *more)), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", _MODELS)
@pytest.mark.parametrize("residual", ["false", "true"])
def test_half_precision_stays_close(run, baseline, name, residual):
    half = ("precision.dtype=bf16", "precision.half_weights=true", f"precision.fp32_residual={residual}")
    expected = baseline(*settings(name)).column("loss")
    assert run(*settings(name), *half).column("loss") == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("gemma", "Gemma3ForCausalLM"),
        ("deepseek", "DeepseekV3ForCausalLM"),
        ("modernbert", "ModernBertForMaskedLM"),
    ],
)
@torch.no_grad()
def test_a_run_exports_to_transformers(baseline, tmp_path, name, class_name):
    with torch.enable_grad():
        folder = baseline(*settings(name)).folder
    convert(folder, tmp_path / "hf", to="hf")
    theirs, tokens = (
        getattr(transformers, class_name).from_pretrained(tmp_path / "hf"),
        tiny.batch()["tokens"],
    )
    tiny.assert_close(models.load_model(folder / "model").logits(tokens), theirs(tokens).logits)
    with pytest.raises(TrainError, match=r"NeMo 1\.x has no such"):
        convert(folder, tmp_path / "model.nemo", to="nemo")


def _multimodal_gemma(folder):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config={**PEERS["gemma3"][1], "vocab_size": tiny.VOCABULARY},
        vision_config={**vision, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = tiny.shaken(transformers.Gemma3ForConditionalGeneration(config)).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["gemma3", "multimodal", "deepseek", "deepseek_lite", "modern", "classifier"]
)
@torch.no_grad()
def test_lora_becomes_an_adapter_that_peft_loads(tmp_path, name):

    peft, base, tokens = pytest.importorskip("peft"), tmp_path / "base", tiny.batch()["tokens"]
    peer = (
        _multimodal_gemma(base)
        if name == "multimodal"
        else twins(name.replace("classifier", "modern"), base)[1]
    )
    stored = models.open_model(base)
    config, start = stored.config, dict(stored.weights())
    tiny.assert_close(models.load_model(base).logits(tokens), peer(tokens).logits)
    if name == "classifier":
        config = config.model_copy(update={"head": models.task_head(config, "classification", ("a", "b"))})
        peer, start = (
            transformers.AutoModelForSequenceClassification.from_pretrained(base),
            stored.weights(config),
        )
        tiny.assert_close(start["head.pooler.weight"], peer.head.dense.weight, 0)
    model, lora = models.build_model(config), Lora(LoraConfig(rank=2, alpha=6), seed=0)
    lora.change(model)
    trained = {key: torch.randn(p.shape) / 8 for key, p in model.named_parameters() if p.requires_grad}
    merged = lora.export({key: trained[key] if key in trained else start[key] for key in model.state_dict()})
    models.save_hf_model(config, merged, tmp_path / "merged")
    models.save_peft_adapter(
        config, merged, trained, tmp_path / "adapter", base=str(base), alpha=6, base_model=stored
    )

    expected = (
        getattr(transformers, models.hf_class(config)).from_pretrained(tmp_path / "merged")(tokens).logits
    )
    tiny.assert_close(
        peft.PeftModel.from_pretrained(peer, tmp_path / "adapter").eval()(tokens).logits, expected
    )
    tiny.assert_close(dict(models.read_weights(tmp_path / "adapter")), dict(merged))


_DEEPSEEK_FLAGS = (
    "--multi-latent-attention --q-lora-rank 12 --kv-lora-rank 6 --qk-head-dim 5 --qk-pos-emb-head-dim 4 "
    "--v-head-dim 3 --kv-channels 128 --qk-layernorm --position-embedding-type rope --rotary-scaling-factor 40 "
    "--mscale 1.0 --mscale-all-dim 1.0 --num-experts 8 --moe-router-topk 4 --moe-router-num-groups 4 "
    "--moe-router-group-topk 2 --moe-router-score-function sigmoid --moe-router-enable-expert-bias "
    "--moe-shared-expert-intermediate-size 16 --moe-ffn-hidden-size 16 --num-layers 2 --moe-layer-freq [0]+[1] "
    "--swiglu --ffn-hidden-size 32 --normalization RMSNorm --disable-bias-linear"
)


def test_megatrons_flags_for_deepseek_give_its_architecture(flags):  # noqa: F811
    model = load_settings([*flags, *_DEEPSEEK_FLAGS.split()]).config.model
    assert (models.hf_class(model), models.hf_problem(model)) == ("DeepseekV3ForCausalLM", None)
    sizes = {"query_rank": 12, "kv_rank": 6, "key_size": 5, "rotary_size": 4, "value_size": 3}
    assert model.latent == models.LatentAttentionConfig(**sizes)
    assert (model.moe.groups, model.moe.top_groups, model.expert_layers) == (4, 2, [1])
    assert (model.rotary_scaling.factor, model.rotary_scaling.attention_factor) == (40, 1)
    assert model.attention_scale == pytest.approx((1 + 0.1 * math.log(40)) ** 2 / 3)
    plain = load_settings([*flags, *_DEEPSEEK_FLAGS.split(), "--rope-type", "rope"]).config.model
    assert (plain.rotary_scaling, plain.attention_scale) == (None, None)


@pytest.mark.parametrize(
    ("frequency", "windows"),
    [("3", [8, 8, None, 8]), ("[0]+[1]*2+[0]", [None, 8, 8, None]), ("1", [None] * 4)],
)
def test_megatrons_flag_for_global_layers(flags, frequency, windows):  # noqa: F811
    more = ["--num-layers", "4", "--window-size", "7,0", "--window-attn-skip-freq", frequency]
    assert [layer.window for layer in load_settings([*flags, *more]).config.model.layers()] == windows


def test_weights_are_refused_under_another_pattern_of_layers(baseline, refusal):
    start = f"init_from={baseline(*settings('gemma')).folder}/model"
    assert "model.window_pattern is GL" in refusal(*settings("gemma"), start, "model.window_pattern=GL")


def test_gemmas_image_token_needs_no_row_in_a_text_model(baseline, run, tmp_path):
    """The published tokenizers of Gemma 3 270M and 1B have one token more than the models."""
    trained, base = baseline(*settings("gemma")).folder / "model", tmp_path / "base"
    convert(trained, base, to="hf")
    with_special_tokens(load_tokenizer(trained), ["<image_soft_token>"]).save_for_transformers(base)
    assert megalith("predict", base, "--text", "the", "--max-new-tokens", "2").exit_code == 0
    tuned = run(*settings("gemma", *LORA), f"init_from={base}", "tokenizer=null")
    assert tuned.weights["embedding.weight"].equal(models.read_weights(base)["embedding.weight"])


@pytest.mark.parametrize("query_rank", [None, 7])
def test_latent_attention_has_the_flops_that_torch_counts(query_rank):
    latent = {"query_rank": query_rank, "kv_rank": 5, "key_size": 3, "rotary_size": 4, "value_size": 7}
    model = tiny.model("gpt", **tiny.LLAMA, latent=latent)
    tokens = torch.arange(12)[None]
    batch = {"tokens": tokens, "labels": tokens, "lengths": torch.tensor([12])}
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.logits(tokens)
    assert step_flops(model.config, token_counts(batch)) == 3 * counter.get_total_flops()
