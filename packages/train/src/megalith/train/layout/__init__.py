"""Applies the parallel and memory settings to a plain model."""
