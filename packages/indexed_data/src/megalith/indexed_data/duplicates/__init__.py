"""Finds text that stands more than once: within a corpus, in two of its parts, or in it and a benchmark."""
