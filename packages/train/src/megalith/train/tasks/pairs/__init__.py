"""Fine-tuning T5 on pairs of texts."""
