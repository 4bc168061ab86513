"""Finds, reads and writes tokenizer files."""
