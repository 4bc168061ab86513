"""One training loop for BERT, GPT and T5, from native, NeMo or Megatron settings."""
