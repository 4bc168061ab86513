"""The implementations of `Tokenizer`, on the `tokenizers` and `sentencepiece` libraries."""
