"""Hugging Face's models, saved by transformers and loaded by us."""

import itertools
import re

import pytest
import torch
import transformers
from torch.nn import functional as F

from megalith.models import generate, load_model, prepare_batch, read_config, save_hf_model
from megalith.models.architectures.common.heads import TASKS
from megalith.models.formats.hf import weights_from_hf
from megalith.models.tensors.accounting import tracked
from megalith.models.tensors.lazy import LazyWeights, as_lazy
from tests.models import tiny
from tests.models.exports import load_in_transformers
from tests.models.tiny import assert_close
from tests.support import hub

COMMON = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 4, "intermediate_size": 24}
T5 = {"num_layers": 2, "d_model": 16, "d_kv": 6, "num_heads": 2, "d_ff": 24, "decoder_start_token_id": 0}
NEAR_BUCKETS = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9}
LINEAR_ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "rope_theta": 50.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 2.0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 50.0, "beta_fast": 2.0, "beta_slow": 0.25}
STRETCHED = {"max_position_embeddings": 64, "head_dim": 16}
GROUPED = {**COMMON, "num_key_value_heads": 2}
SPARSE = {**GROUPED, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
ORIGINAL = {"original_max_position_embeddings": 16}
DISTILLED = {"n_layers": 2, "dim": 16, "n_heads": 4, "hidden_dim": 24}
GEMMA = {**GROUPED, "num_hidden_layers": 3, "head_dim": 6, "sliding_window": 3, "query_pre_attn_scalar": 5}
LATENT = {"kv_lora_rank": 6, "qk_nope_head_dim": 5, "qk_rope_head_dim": 8, "v_head_dim": 3}
DEEPSEEK = {
    **SPARSE,
    **LATENT,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
}
MODERN = {
    **COMMON,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")),
    "num_hidden_layers": 3,
    "local_attention": 4,
    "global_rope_theta": 50.0,
    "local_rope_theta": 5.0,
}
PEERS = {
    "gemma3": (
        "Gemma3ForCausalLM",
        {**GEMMA, "sliding_window_pattern": 2, "rope_scaling": LINEAR_ROPE, "rope_local_base_freq": 5.0},
    ),
    "deepseek": (
        "DeepseekV3ForCausalLM",
        {
            **DEEPSEEK,
            "q_lora_rank": 7,
            "max_position_embeddings": 64,
            "rope_parameters": {**YARN, **ORIGINAL, "mscale": 0.7, "mscale_all_dim": 1.3},
        },
    ),
    "deepseek_lite": (
        "DeepseekV3ForCausalLM",
        {
            **DEEPSEEK,
            "q_lora_rank": None,
            "rope_interleave": False,
            "n_shared_experts": 2,
            "rms_norm_eps": 0.01,
        },
    ),
    "modern": ("ModernBertForMaskedLM", {**MODERN, "classifier_pooling": "mean"}),
    "modern_biased": (
        "ModernBertForMaskedLM",
        {
            **MODERN,
            **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True),
            **dict.fromkeys(("decoder_bias", "tie_word_embeddings"), False),
            "classifier_activation": "silu",
            "global_attn_every_n_layers": 2,
        },
    ),
    "llama3": ("LlamaForCausalLM", {**GROUPED, **STRETCHED, "rope_parameters": LLAMA3_ROPE | ORIGINAL}),
    "window": ("MistralForCausalLM", {**GROUPED, "sliding_window": 3}),
    "qwen2_yarn": ("Qwen2ForCausalLM", {**GROUPED, **STRETCHED, "rope_parameters": YARN | ORIGINAL}),
    "qwen3": ("Qwen3ForCausalLM", {**GROUPED, "head_dim": 6, "tie_word_embeddings": True}),
    "mixtral": ("MixtralForCausalLM", {**GROUPED, "num_local_experts": 4, "sliding_window": 5}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {**SPARSE, "num_experts": 4, "mlp_only_layers": [0], "norm_topk_prob": True},
    ),
    "qwen2_moe": ("Qwen2MoeForCausalLM", {**SPARSE, "num_experts": 4, "shared_expert_intermediate_size": 12}),
    "glm4_moe": (
        "Glm4MoeForCausalLM",
        {**SPARSE, "n_routed_experts": 4, "routed_scaling_factor": 2.5, "use_qk_norm": True},
    ),
    "nanochat": ("NanoChatForCausalLM", {**GROUPED, "final_logit_softcapping": 0.5}),
    "pythia": ("GPTNeoXForCausalLM", {**COMMON, "rotary_pct": 0.5}),
    "roberta": ("RobertaForMaskedLM", {**COMMON, "pad_token_id": 1}),
    "xlm_roberta": ("XLMRobertaForMaskedLM", {**COMMON, "pad_token_id": 1}),
    "distilled": ("DistilBertForMaskedLM", DISTILLED),
    "bert": ("BertForPreTraining", COMMON),
    "relu_bert": ("BertForPreTraining", {**COMMON, "hidden_act": "relu", "layer_norm_eps": 0.01}),
    "gpt2": ("GPT2LMHeadModel", {"n_layer": 2, "n_embd": 16, "n_head": 4, "initializer_range": 0.3}),
    "llama": ("LlamaForCausalLM", {**COMMON, "num_key_value_heads": 2, "rope_parameters": LINEAR_ROPE}),
    "mistral": (
        "MistralForCausalLM",
        {**COMMON, "num_key_value_heads": 1, "head_dim": 8, "hidden_act": "relu2"},
    ),
    "gpt_neox": ("GPTNeoXForCausalLM", {**COMMON, "use_parallel_residual": False, "rotary_pct": 0.5}),
    "roformer": ("RoFormerForMaskedLM", COMMON),
    "mt5": ("MT5ForConditionalGeneration", T5),
    "t5": ("T5ForConditionalGeneration", {**T5, **NEAR_BUCKETS, "num_layers": 3, "num_decoder_layers": 2}),
    "gated_t5": (
        "T5ForConditionalGeneration",
        {**T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
}


def twins(name, folder, task=None, **more):
    class_name, settings = PEERS[name]
    class_name = re.sub("For[A-Z].*|LMHeadModel", task, class_name) if task else class_name
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    peer = tiny.shaken(
        kind(kind.config_class(vocab_size=tiny.VOCABULARY, **{"pad_token_id": None} | settings | more))
    ).eval()
    for module in peer.modules():
        if hasattr(module, "create_weight"):  # RoFormer's sines and cosines are no weights.
            module.weight = torch.nn.Parameter(module.create_weight())
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias.normal_(std=0.2)
    # A tied T5 with embeddings of the usual size would only ever repeat its input.
    peer.get_input_embeddings().weight.data *= 0.3
    peer.save_pretrained(folder, max_shard_size="8KB")
    return load_model(folder), peer


def both_logits(model, peer, batch):
    """Our logits and the peer's, at the real positions, and the peer's whole output."""
    tokens, lengths = batch["tokens"], batch["lengths"]
    real = torch.arange(tokens.shape[1]) < lengths[:, None]
    if model.config.family == "t5":
        output = peer(tokens, attention_mask=real, decoder_input_ids=batch["decoder_tokens"])
        return model.logits(tokens, batch["decoder_tokens"], lengths), output[0], output
    if model.config.family == "bert":
        output = peer(tokens, attention_mask=real, token_type_ids=batch["token_types"])
        return model.logits(tokens, lengths, batch["token_types"])[real], output[0][real], output
    output = peer(tokens, attention_mask=real)
    return model.logits(tokens, lengths)[real], output[0][real], output


def batch_for(peer, *lengths):
    """RoBERTa finds its positions from the ids that are not its padding's."""
    batch = tiny.batch(*lengths)
    batch["token_types"] %= getattr(peer.config, "type_vocab_size", 2)
    return batch | {"tokens": batch["tokens"].clamp(min=2)} if peer.config.pad_token_id else batch


def exported(model, peer, folder):
    save_hf_model(model.config, model.state_dict(), folder / "export", {"pad": peer.config.pad_token_id})
    again = load_in_transformers(folder / "export")
    assert type(again) is type(peer)
    return again


def assert_same_hidden_states(model, peer, tokens):
    if model.config.family == "t5":
        theirs = peer(tokens, decoder_input_ids=tokens, output_hidden_states=True)
        assert_close(
            model.hidden_states(tokens, decoder_tokens=tokens), theirs.decoder_hidden_states[-1], 2e-5
        )
    theirs = peer.encoder if model.config.family == "t5" else peer.base_model
    assert_close(model.hidden_states(tokens), theirs(tokens).last_hidden_state, 2e-5)


@pytest.mark.parametrize("name", PEERS)
def test_logits_loss_and_gradients(name, tmp_path):
    model, peer = twins(name, tmp_path)
    batch = batch_for(peer)
    ours, theirs, output = both_logits(model, peer, batch)
    assert_close(ours, theirs, 2e-5)
    assert_same_hidden_states(model, peer, batch["tokens"][:1])
    if model.config.family != "t5":
        assert_close(both_logits(model, exported(model, peer, tmp_path), batch)[1], theirs, 2e-5)

    expected = F.cross_entropy(output[0].mT, batch["labels"], ignore_index=-1, reduction="sum")
    if name.endswith("bert"):
        expected += F.cross_entropy(output[1], batch["sentence_labels"], ignore_index=-1, reduction="sum")
    ignored = {key: batch[key].where(batch[key] >= 0, -100) for key in ("labels", "sentence_labels")}
    loss = tiny.total(tiny.run(model, batch | ignored))
    assert_close(loss, expected)
    renamed = weights_from_hf(
        peer.config.to_dict(), model.config, tracked(as_lazy(tiny.gradients(peer, expected)))
    )
    assert_close(tiny.gradients(model, loss), dict(LazyWeights(renamed)))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("bert", kind) for kind in ("classification", "regression", "tagging", "spans")),
        *((name, "classification") for name in ("roberta", "distilled", "roformer", "gpt2", "qwen3_moe")),
        *(("modern", kind) for kind in ("classification", "regression", "tagging", "spans")),
        *((name, "classification") for name in ("modern_biased", "deepseek")),
        ("roberta", "tagging"),
        ("distilled", "spans"),
    ],
)
def test_fine_tuned_heads_in_and_out(name, kind, tmp_path):
    labels = {"regression": ["LABEL_0"], "spans": []}.get(kind, ["O", "B-x", "I-x"])
    names = {"id2label": dict(enumerate(labels))} if labels else {}
    model, peer = twins(name, tmp_path, TASKS[kind], pad_token_id=1, **names)
    assert (model.config.head.kind, model.config.head.outputs) == (kind, len(labels) or 2)
    batch = batch_for(peer)
    real = torch.arange(13) < batch["lengths"][:, None]
    batch["labels"] = {
        "classification": torch.tensor([2, 0, 1]),
        "regression": torch.tensor([0.5, -1.5, 2.0]),
        "tagging": batch["tokens"].remainder(3).where(real, -100),
        "spans": torch.tensor([[1, 9], [0, 0], [3, 6]]),
    }[kind]
    inputs, counts = prepare_batch(model.config, batch)
    types = {"token_type_ids": batch["token_types"]} if getattr(model.config, "token_types", 0) else {}
    for other in (peer, exported(model, peer, tmp_path)):
        assert other.config.id2label == peer.config.id2label
        labelled = {} if kind == "spans" else {"labels": batch["labels"]}
        output = other(batch["tokens"].where(real, 1), attention_mask=real, **types, **labelled)
        if kind == "spans":
            logits = torch.stack([output.start_logits, output.end_logits], 1).where(
                real[:, None], -torch.inf
            )[..., :11]
            loss = F.cross_entropy(logits.mT, batch["labels"])
        else:
            logits, loss = output.logits[real] if kind == "tagging" else output.logits, output.loss
        assert_close(model.predict(inputs), logits, 2e-5)
        assert_close(model(**inputs)["task_loss"] / counts["task_loss"], loss, 2e-5)


@pytest.mark.parametrize("name", ["bert", "modern"])
def test_an_encoder_saved_without_a_head_loads(name, tmp_path):
    model, peer = twins(name, tmp_path, "Model")
    assert_same_hidden_states(model, exported(model, peer, tmp_path), tiny.batch()["tokens"])
    assert_same_hidden_states(model, peer, tiny.batch()["tokens"])


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "window", "qwen3_moe", "gemma3", "deepseek"])
@pytest.mark.parametrize("beams", [1, 3])
def test_a_batch_decodes_as_transformers_decodes_each_prompt(name, beams, tmp_path):
    model, peer = twins(name, tmp_path)
    batch = tiny.batch((11, 4, 7, 1, 2, 9))
    prompts = [row[:length].tolist() for row, length in zip(batch["tokens"], batch["lengths"], strict=True)]
    # Tokens that the model does say, so that rows end at different times.
    eos = [tokens[-1] for tokens in generate(model, prompts[1:3], eos_id=None, max_new_tokens=4, beams=beams)]
    expected = []
    for prompt in prompts:
        tokens = torch.tensor([prompt])
        options = {"max_new_tokens": 8, "num_beams": beams, "eos_token_id": eos, "pad_token_id": eos[0]}
        new = peer.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0].tolist()
        new = new[1 if name == "t5" else len(prompt) :]
        expected.append(list(itertools.takewhile(lambda token: token not in eos, new)))
    assert len({len(tokens) for tokens in expected}) > 1
    assert generate(model, prompts, eos_id=eos, max_new_tokens=8, beams=beams) == expected


def test_a_bert_without_a_sentence_head_loads_without_one(tmp_path):
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=9, **COMMON)).save_pretrained(tmp_path)
    assert read_config(tmp_path).sentence_head_layers == 0
    assert load_model(tmp_path).sentence_head is None


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("google-bert/bert-base-uncased", "BertForPreTraining"),
        ("FacebookAI/roberta-base", "RobertaForMaskedLM"),
        ("FacebookAI/xlm-roberta-base", "XLMRobertaForMaskedLM"),
        ("distilbert/distilbert-base-uncased", "DistilBertForMaskedLM"),
        ("answerdotai/ModernBERT-base", "ModernBertForMaskedLM"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
        ("google/flan-t5-small", "T5ForConditionalGeneration"),
        ("openai-community/gpt2", "GPT2LMHeadModel"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM"),
    ],
)
@torch.no_grad()
@pytest.mark.slow
def test_published_models(name, class_name):
    model = load_model(hub(name))
    peer = getattr(transformers, class_name).from_pretrained(name, dtype=torch.float32)
    ours, theirs, _ = both_logits(model, peer, batch_for(peer, (300 if "Modern" in name else 20, 5)))
    assert (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()


def test_bert_s_old_names_for_norms_are_read(tmp_path):
    model, peer = twins("bert", tmp_path)
    weights = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ): tensor
        for name, tensor in peer.state_dict().items()
    }
    renamed = LazyWeights(weights_from_hf({"model_type": "bert"}, model.config, as_lazy(weights)))
    assert_close(dict(renamed), dict(model.state_dict()), 0)
