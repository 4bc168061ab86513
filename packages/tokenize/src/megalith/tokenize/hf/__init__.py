"""Reads and writes Hugging Face's tokenizer folders."""
