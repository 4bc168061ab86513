"""Adapters that peft saved give peft's logits."""

import json

import pytest
import torch
import transformers

from megalith import models

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 24}
SIZES |= {"vocab_size": 30, "initializer_range": 0.2}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4, "vocab_size": 30}
GPT2 = {"n_embd": 16, "n_layer": 1, "n_head": 4, "vocab_size": 30, "initializer_range": 0.2}
BASES = {
    "tied": ("LlamaForCausalLM", SIZES | {"tie_word_embeddings": True}, "q_proj"),
    "untied": ("LlamaForCausalLM", SIZES, "q_proj"),
    "gpt2": ("GPT2LMHeadModel", GPT2, "c_attn"),
    "neox": ("GPTNeoXForCausalLM", SIZES | {"rotary_pct": 0.5}, "query_key_value"),
    "t5": ("T5ForConditionalGeneration", T5, "q"),
    "bert": ("BertForMaskedLM", SIZES, "query"),
}
TABLES = ["embed_tokens", "lm_head"]
NEW = [30, 31]


def adapt(folder, base, options, rows=30, **saving):
    """Saves a base, and an adapter with random values in place of training. Returns peft's model."""
    name, settings, target = BASES[base]
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    kind(kind.config_class(**settings)).save_pretrained(folder / "base")
    model = kind.from_pretrained(folder / "base")
    if rows > 30:
        model.resize_token_embeddings(rows, mean_resizing=saving.get("save_embedding_layers") is False)
    lora = {"r": 2, "lora_alpha": 5, "target_modules": [target]} | options
    model = peft.get_peft_model(
        model,
        peft.TrainableTokensConfig(**options) if "token_indices" in options else peft.LoraConfig(**lora),
    )
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter) / 5
    model.save_pretrained(folder / "adapter", **saving)
    return model.eval()


@torch.no_grad()
def assert_same_logits(folder, theirs, rows):
    tokens = torch.arange(rows - 14, rows).view(2, 7)
    more = [tokens] if theirs.config.is_encoder_decoder else []
    expected = theirs(input_ids=tokens, **dict(zip(["decoder_input_ids"], more, strict=False))).logits
    torch.testing.assert_close(
        models.load_model(folder).logits(tokens, *more), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("base", "rows", "options"),
    [
        (
            "tied",
            30,
            {
                "target_modules": ["q_proj", "v_proj"],
                "rank_pattern": {"v_proj": 3},
                "alpha_pattern": {"v_proj": 1},
            },
        ),
        (
            "tied",
            30,
            {
                "target_modules": "all-linear",
                "use_rslora": True,
                "use_dora": True,
                "modules_to_save": ["norm"],
            },
        ),
        ("tied", 30, {"target_modules": TABLES}),
        ("tied", 32, {"target_modules": ["embed_tokens"]}),
        ("tied", 32, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("tied", 32, {}),
        ("tied", 30, {"modules_to_save": ["embed_tokens"]}),
        ("tied", 32, {"modules_to_save": ["embed_tokens"]}),
        ("tied", 32, {"modules_to_save": ["lm_head"]}),
        ("tied", 32, {"modules_to_save": TABLES}),
        ("tied", 32, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("untied", 32, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
        ("tied", 32, {"trainable_token_indices": NEW}),
        ("tied", 30, {"trainable_token_indices": {"embed_tokens": [29, 20], "lm_head": [21]}}),
        ("tied", 30, {"token_indices": [29, 20]}),
        ("untied", 32, {"trainable_token_indices": NEW}),
        ("untied", 32, {"trainable_token_indices": NEW, "modules_to_save": ["lm_head"]}),
        ("tied", 32, {"trainable_token_indices": NEW, "target_modules": ["lm_head"]}),
        ("gpt2", 32, {"modules_to_save": ["wte"], "bias": "all"}),
        ("gpt2", 32, {"trainable_token_indices": NEW}),
        ("neox", 32, {"modules_to_save": ["embed_in", "embed_out", "lm_head"]}),
        ("t5", 32, {"modules_to_save": ["shared", "lm_head"]}),
        ("t5", 32, {"trainable_token_indices": NEW}),
        ("bert", 32, {"modules_to_save": ["word_embeddings"]}),
        (
            "bert",
            32,
            {"modules_to_save": ["decoder"], "trainable_token_indices": {"position_embeddings": [1]}},
        ),
        ("bert", 32, {"trainable_token_indices": NEW}),
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_logits(tmp_path, base, rows, options):
    theirs = adapt(tmp_path, base, options, rows)
    assert_same_logits(tmp_path / "adapter", theirs, rows)
    stored = models.open_model(tmp_path / "adapter")
    assert not [name for name in stored.left_out(stored.weights()) if "lora" in name or "delta" in name]


@pytest.mark.parametrize("base", ["tied", "untied"])
def test_new_tokens_need_no_saved_tables(tmp_path, base):
    theirs = adapt(tmp_path, base, {"trainable_token_indices": NEW}, 32, save_embedding_layers=False)
    assert_same_logits(tmp_path / "adapter", theirs, 32)


def test_what_cannot_be_merged_is_refused(tmp_path):
    adapt(tmp_path, "tied", {"trainable_token_indices": [3]})
    record = tmp_path / "adapter/adapter_config.json"
    settings = json.loads(record.read_text())
    for change, message in (
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, "changes the base"),
        ({"trainable_token_indices": None}, "do not say which"),
        ({"base_model_name_or_path": "/no/such/base"}, "base_model_name_or_path is /no/such/base"),
        ({"base_model_name_or_path": str(record.parent)}, "names no whole model"),
    ):
        record.write_text(json.dumps(settings | change))
        with pytest.raises(models.ModelError, match=message):
            models.load_model(record.parent)
