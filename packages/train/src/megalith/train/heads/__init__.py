"""Labelled texts on their way to a head and back, for training, `test` and `predict` alike."""
