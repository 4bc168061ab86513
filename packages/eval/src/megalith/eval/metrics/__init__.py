"""The metrics. Each is a subclass of `base.Metric`, which `scorer.py` chooses by name."""
