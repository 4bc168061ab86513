"""The three kinds of model: an encoder (BERT), a decoder (GPT), and an encoder with a decoder (T5)."""
