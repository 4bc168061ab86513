# Mixtral 8x7B, for 128 x 80 GB. It has never been run at this size.
# To continue the published model, add init_from=mistralai/Mixtral-8x7B-v0.1.
run_dir: runs/mixtral-8x7b
model:
  {family: gpt, num_layers: 32, hidden_size: 4096, num_heads: 32, num_kv_heads: 8, ffn_size: 14336, vocab_size: 32000,
   positions: rotary, max_positions: 32768, rotary_base: 1000000, moe: {num_experts: 8, every: 1, top_k: 2},
   norm: rmsnorm, activation: silu, gated: true, bias: false, tie_embeddings: false, hidden_dropout: 0, attention_dropout: 0}
tokenizer: {source: "???"}
data: {prefixes: "???", seq_length: 4096, split: "999,1,0"}
batch: {micro_size: 1, global_size: 1024}
duration: {steps: 10000}
optimizer: {lr: 3.0e-5, beta2: 0.95, weight_decay: 0.1}
schedule: {kind: cosine, warmup: 500, min_lr: 3.0e-6}
precision: {half_weights: true}
parallel: {pipeline: 4, expert: 8, sharding: optimizer}
validation: {every: 500, batches: 2}
