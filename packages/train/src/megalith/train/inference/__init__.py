"""The commands that use a trained model: `test`, `predict` and `convert`."""
