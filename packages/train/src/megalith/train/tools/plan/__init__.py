"""Estimates what each layout of a run would cost, without building the model."""
