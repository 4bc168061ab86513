"""BERT, GPT and T5 built from one transformer block."""
