# A GPT that learns something in a few minutes on a laptop.
# For its mixture-of-experts twin, add model.moe.num_experts=4.
run_dir: runs/gpt-small
model: {family: gpt, num_layers: 2, hidden_size: 128, num_heads: 4, max_positions: 128,
        positions: rotary, hidden_dropout: 0.0, attention_dropout: 0.0}
tokenizer: {source: "???"}
data: {prefixes: "???", split: "95,5,0", seq_length: 128}
batch: {micro_size: 16}
duration: {steps: 800}
optimizer: {lr: 4.0e-3, beta2: 0.95, weight_decay: 0.1}
schedule: {kind: cosine, warmup: 50, min_lr: 2.0e-4}
validation: {every: 200, batches: 20}
