# Fine-tunes t5-small on source and target files, and exports the checkpoint with the best exact match.
run_dir: runs/t5-finetune
init_from: google-t5/t5-small
data:
  train: {sources: "???", targets: "???"}
  validation: {sources: "???", targets: "???", names: dev, micro_batch_size: 64,
               predictions_prefix: "${run_dir}/predictions"}
batch: {micro_size: 16}
duration: {epochs: 1}
optimizer: {lr: 5.0e-4, weight_decay: 0.0}
schedule: {kind: linear, warmup_fraction: 0.05}
validation: {every_epochs: 0.5, at_start: true}
checkpoint: {monitor: validation_exact_string_match, keep: 1, export_best: true}
