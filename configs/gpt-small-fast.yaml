# Reaches gpt-small.yaml's loss in far less time; docs/recipes.md says how. `make pretrain-gpt` runs it.
# The model is narrow, since in a minute more text teaches more than more weights do. For a longer run, widen it.
# Its block is nanochat's, and it exports to transformers as a NanoChat.
run_dir: runs/gpt-small-fast
model: {family: gpt, num_layers: 2, hidden_size: 64, num_heads: 2, max_positions: 128, positions: rotary,
        norm: rmsnorm, norm_weights: false, embedding_norm: true, qk_norm: true, activation: squared_relu,
        bias: false, tie_embeddings: false, embedding_init_std: 0.8, hidden_dropout: 0.0, attention_dropout: 0.0}
tokenizer: {source: "???"}
data: {prefixes: "???", split: "95,5,0", seq_length: 128}
batch: {micro_size: 16}
duration: {steps: 480}
optimizer:
  kind: muon
  lr: 0.02
  scale: shape
  momentum: 0.85
  beta1: 0.8
  beta2: 0.99
  weight_decay: 0.05
  roles: {embedding: {lr: 0.4, weight_decay: 0}, head: {lr: 0.012, weight_decay: 0}}
schedule: {kind: wsd, warmup: 10, wsd_fraction: 0.65, wsd_shape: linear}
validation: {every: 160, batches: 20}
