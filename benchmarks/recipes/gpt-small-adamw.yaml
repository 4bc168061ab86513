# configs/gpt-small-fast.yaml with AdamW, at the best of ten settings, for the steps that reach its loss on novels.
model: {family: gpt, num_layers: 2, hidden_size: 64, num_heads: 2, max_positions: 128, positions: rotary,
        norm: rmsnorm, norm_weights: false, embedding_norm: true, qk_norm: true, activation: squared_relu,
        bias: false, tie_embeddings: false, embedding_init_std: 0.8, hidden_dropout: 0.0, attention_dropout: 0.0}
tokenizer: {source: "???"}
data: {prefixes: "???", split: "95,5,0", seq_length: 128}
batch: {micro_size: 16}
duration: {steps: 540}
optimizer:
  lr: 0.006
  beta1: 0.8
  beta2: 0.99
  weight_decay: 0.05
  roles: {embedding: {lr: 0.4, weight_decay: 0}, head: {lr: 0.012, weight_decay: 0}}
schedule: {kind: wsd, warmup: 10, wsd_fraction: 0.65, wsd_shape: linear}
validation: {every: 180, batches: 20}
