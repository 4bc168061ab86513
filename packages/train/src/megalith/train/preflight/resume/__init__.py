"""Compares the checkpoint that a run resumes with its present settings, files and model."""
