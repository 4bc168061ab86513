# configs/bert-small-fast.yaml with AdamW, at the best of eleven settings, for the steps that reach its loss on novels.
model: {family: bert, num_layers: 2, hidden_size: 64, num_heads: 4, max_positions: 64, positions: rotary,
        norm_position: post, init_std: 0.08, hidden_dropout: 0.0, attention_dropout: 0.0}
tokenizer: {source: "???"}
data: {prefixes: "???", split: "95,5,0", seq_length: 64, mask_probability: 0.3, validation_mask_probability: 0.15}
batch: {micro_size: 32}
duration: {steps: 1200}
optimizer: {lr: 0.005, beta1: 0.8, beta2: 0.98, weight_decay: 0.05, roles: {embedding: {lr: 0.04}, bias: {lr: 0.03}}}
schedule: {kind: wsd, warmup: 150, wsd_fraction: 0.5, wsd_shape: linear}
validation: {every: 400, batches: 40}
