"""Scores the examples of some files, and builds and prints the report."""
