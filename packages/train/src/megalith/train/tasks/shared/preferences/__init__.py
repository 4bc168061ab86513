"""Reads pairs of a chosen and a rejected answer, for preference tuning and for reward models."""
