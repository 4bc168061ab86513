# Reaches bert-small.yaml's masked-token loss in far less time; docs/recipes.md says how. `make pretrain-bert` runs it.
# The model is narrow, since in a minute more steps teach more than more weights do. For a longer run, widen it.
# It exports to transformers as a RoFormer.
run_dir: runs/bert-small-fast
model: {family: bert, num_layers: 2, hidden_size: 64, num_heads: 4, max_positions: 64, positions: rotary,
        norm_position: post, init_std: 0.08, hidden_dropout: 0.0, attention_dropout: 0.0}
tokenizer: {source: "???"}
data: {prefixes: "???", split: "95,5,0", seq_length: 64, mask_probability: 0.3, validation_mask_probability: 0.15}
batch: {micro_size: 32}
duration: {steps: 800}
optimizer: {kind: muon, lr: 0.012, momentum: 0.9, beta2: 0.98, weight_decay: 0.05}
schedule: {kind: wsd, warmup: 20, wsd_fraction: 0.5, wsd_shape: linear}
validation: {every: 400, batches: 40}
