"""Turns the rows of the files into examples: pairs predictions with references, and leaves out padding."""
