"""From our tensors' names to those of transformers. Fused projections are first cut into q, k and v."""

from .renaming import Rules

POST_NORMS: Rules = [
    (r"^encoder\.norm", "embeddings.LayerNorm"),
    (r"attention_norm", "attention.output.LayerNorm"),
    (r"mlp_norm", "output.LayerNorm"),
]
PRE_NORMS: Rules = [
    (r"^encoder\.norm", "encoder.ln"),
    (r"attention_norm", "attention.ln"),
    (r"mlp_norm", "ln"),
]
BERT: Rules = [
    (r"^embedding\.", "embeddings.word_embeddings."),
    (r"^type_embedding", "embeddings.token_type_embeddings"),
    (r"^encoder\.position_embedding", "embeddings.position_embeddings"),
    (r"\.blocks\.", ".layer."),
    (r"attention\.q\.", "attention.self.query."),
    (r"attention\.k\.", "attention.self.key."),
    (r"attention\.v\.", "attention.self.value."),
    (r"attention\.output\.(weight|bias)", r"attention.output.dense.\1"),
    (r"mlp\.up", "intermediate.dense"),
    (r"mlp\.down", "output.dense"),
    (r"^token_head\.layers\.0", "cls.predictions.transform.dense"),
    (r"^token_head\.norm", "cls.predictions.transform.LayerNorm"),
    (r"^token_head\.vocabulary\.bias", "cls.predictions.bias"),
    (r"^token_head\.vocabulary", "cls.predictions.decoder"),
    (r"^sentence_head\.layers\.0", "pooler.dense"),
    (r"^sentence_head\.layers\.1", "cls.seq_relationship"),
    (r"^(embeddings|encoder|pooler)\.", r"bert.\1."),
]
GPT2: Rules = [
    (r"^embedding", "transformer.wte"),
    (r"^decoder\.position_embedding", "transformer.wpe"),
    (r"^decoder\.norm", "transformer.ln_f"),
    (r"^decoder\.blocks", "transformer.h"),
    (r"attention_norm", "ln_1"),
    (r"mlp_norm", "ln_2"),
    (r"attention\.qkv", "attn.c_attn"),
    (r"attention\.output", "attn.c_proj"),
    (r"mlp\.up", "mlp.c_fc"),
    (r"mlp\.down", "mlp.c_proj"),
    (r"^token_head", "lm_head"),
]
LLAMA: Rules = [
    (r"^embedding", "model.embed_tokens"),
    (r"^decoder\.norm", "model.norm"),
    (r"^decoder\.blocks", "model.layers"),
    (r"attention_norm", "input_layernorm"),
    (r"mlp_norm", "post_attention_layernorm"),
    (r"\.attention\.(\w)\w*", r".self_attn.\1_proj"),
    (r"mlp\.(gate|up|down)", r"mlp.\1_proj"),
    (r"^token_head", "lm_head"),
]
T5: Rules = [
    (r"^embedding", "shared"),
    (r"\.relative_bias", ".block.0.layer.0.SelfAttention.relative_attention_bias"),
    (r"coder\.norm", "coder.final_layer_norm"),
    (r"\.blocks\.", ".block."),
    (r"\.attention_norm", ".layer.0.layer_norm"),
    (r"\.cross_attention_norm", ".layer.1.layer_norm"),
    (r"\.attention\.(\w)\w*", r".layer.0.SelfAttention.\1"),
    (r"\.cross_attention\.(\w)\w*", r".layer.1.EncDecAttention.\1"),
    (r"^(encoder.*)\.mlp", r"\1.layer.1.mlp"),
    (r"^(decoder.*)\.mlp", r"\1.layer.2.mlp"),
    (r"mlp_norm", "layer_norm"),
    (r"mlp\.gate", "DenseReluDense.wi_0"),
    (r"mlp\.up", "DenseReluDense.wi"),
    (r"mlp\.down", "DenseReluDense.wo"),
    (r"^token_head", "lm_head"),
]
