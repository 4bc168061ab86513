"""SQuAD exact match and F1, and other metrics, for prediction files."""
