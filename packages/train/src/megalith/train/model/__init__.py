"""Builds a model from its spec, applies the transforms, splits it over the ranks, and runs its passes."""
