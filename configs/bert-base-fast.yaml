# NOT TUNED, and not yet run to its end: MosaicBERT's published masking, rates and schedule, with no sentence loss.
# Rotary positions take the place of its ALiBi and gated MLP, so that it exports to transformers as a RoFormer.
# By `megalith plan`'s estimate, it fits GPUs from 1 x 16 GB up.
run_dir: runs/bert-base-fast
model: {family: bert, num_layers: 12, hidden_size: 768, num_heads: 12, max_positions: 512, positions: rotary,
        norm_position: post, activation: gelu, sentence_head_layers: 0, attention_dropout: 0.0}
tokenizer: {type: BertWordPieceLowerCase}
data: {prefixes: "???", split: "949,50,1", seq_length: 128, workers: 2,
       mask_probability: 0.3, validation_mask_probability: 0.15}
batch: {micro_size: 128, global_size: 4096}
duration: {steps: 70000}
optimizer: {lr: 5.0e-4, beta2: 0.98, epsilon: 1.0e-6}
schedule: {kind: linear, warmup_fraction: 0.06, min_lr: 1.0e-5}
precision: {half_weights: true}
validation: {every: 2000, batches: 10, test_batches: 10}
