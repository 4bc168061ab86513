# Llama 3.1 8B at 32,768 tokens, for 64 x 80 GB. It has never been run at this size.
# To continue the published model, add init_from=meta-llama/Llama-3.1-8B.
run_dir: runs/llama3-8b-32k
model:
  {family: gpt, num_layers: 32, hidden_size: 4096, num_heads: 32, num_kv_heads: 8, ffn_size: 14336, vocab_size: 128256,
   positions: rotary, max_positions: 131072, rotary_base: 500000, rotary_scaling: {kind: llama3, factor: 8, original_positions: 8192},
   norm: rmsnorm, activation: silu, gated: true, bias: false, tie_embeddings: false, hidden_dropout: 0, attention_dropout: 0}
tokenizer: {source: "???"}
data: {prefixes: "???", seq_length: 32768, split: "999,1,0", reset_attention_mask: true}
batch: {micro_size: 1, global_size: 128}
duration: {steps: 2500}
optimizer: {lr: 3.0e-5, beta2: 0.95, weight_decay: 0.1}
schedule: {kind: cosine, warmup: 100, min_lr: 3.0e-6}
precision: {half_weights: true}
parallel: {tensor: 2, sequence: true, context: 4, sharding: optimizer}
validation: {every: 250, batches: 2}
