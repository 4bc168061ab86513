# NOT TUNED, and not yet run to its end: nanochat's published model, rates and schedule at GPT-2 small's width and
# depth, for 2.6 billion tokens. Sweep its rates on a short run first. It exports to transformers as a NanoChat.
# By `megalith plan`'s estimate, it fits GPUs from 1 x 16 GB up.
run_dir: runs/gpt-0.125b-fast
model: {family: gpt, num_layers: 12, hidden_size: 768, num_heads: 6, max_positions: 2048, positions: rotary,
        norm: rmsnorm, norm_weights: false, embedding_norm: true, qk_norm: true, activation: squared_relu,
        bias: false, tie_embeddings: false, zero_init: true, embedding_init_std: 0.8, logit_softcap: 15,
        hidden_dropout: 0.0, attention_dropout: 0.0}
tokenizer: {type: GPT2BPETokenizer}
data: {prefixes: "???", split: "98,2,0", seq_length: 2048}
batch: {micro_size: 8, global_size: 256}
duration: {steps: 5000}
optimizer:
  kind: muon
  lr: 0.02
  scale: shape
  beta1: 0.8
  beta2: 0.95
  roles: {embedding: {lr: 0.3, weight_decay: 0}, head: {lr: 0.008}}
schedule: {kind: wsd, warmup: 40, wsd_fraction: 0.65, wsd_shape: linear, min_lr: 0.001}
precision: {half_weights: true}
validation: {every: 250, batches: 10}
