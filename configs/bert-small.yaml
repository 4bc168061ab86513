# A BERT that learns something in a few minutes on a laptop.
# With learned positions and the usual small weights, it would take far longer to start using context.
# Rotary positions and post-norm make it a RoFormer for transformers.
run_dir: runs/bert-small
model: {family: bert, num_layers: 2, hidden_size: 128, num_heads: 4, max_positions: 64,
        positions: rotary, norm_position: post, init_std: 0.06, hidden_dropout: 0.0, attention_dropout: 0.0}
tokenizer: {source: "???"}
data: {prefixes: "???", split: "95,5,0", seq_length: 64}
batch: {micro_size: 32}
duration: {steps: 1600}
optimizer: {lr: 2.0e-3, beta2: 0.98}
schedule: {kind: wsd, warmup: 100, wsd_length: 400, wsd_shape: linear}
validation: {every: 400, batches: 40}
