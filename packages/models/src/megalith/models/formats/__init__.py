"""Other projects' files: Hugging Face's, NeMo's and Megatron-LM's. Only reading a tensor imports torch."""
