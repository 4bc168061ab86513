# ModernBERT-base's architecture, on a dataset from `megalith preprocess --split-sentences`. The rates are NOT TUNED.
# By `megalith plan`'s estimate, it fits GPUs from 1 x 16 GB up.
run_dir: runs/modernbert-base
model:
  family: bert
  num_layers: 22
  hidden_size: 768
  num_heads: 12
  ffn_size: 1152
  activation: gelu
  gated: true
  positions: rotary
  max_positions: 8192
  rotary_base: 160000
  window: 65  # A token and 64 on each side.
  window_pattern: GLL
  local_rotary: {base: 10000}
  embedding_norm: true
  first_norm: false
  bias: false
  norm_bias: false
  head_bias: false
  token_types: 0
  sentence_head_layers: 0
  classifier_pooling: mean
  hidden_dropout: 0
  attention_dropout: 0
tokenizer: {source: answerdotai/ModernBERT-base}
data: {prefixes: "???", split: "998,1,1", seq_length: 1024, mask_probability: 0.3, workers: 2}
batch: {micro_size: 16, global_size: 1024}
duration: {steps: 100000}
optimizer: {lr: 8.0e-4, beta2: 0.98, epsilon: 1.0e-6, weight_decay: 0.01}
schedule: {kind: wsd, warmup: 3000, wsd_fraction: 0.1}
precision: {half_weights: true}
validation: {every: 2000, batches: 10, test_batches: 100}
