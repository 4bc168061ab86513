"""Pretraining BERT, GPT or T5 on indexed datasets."""
