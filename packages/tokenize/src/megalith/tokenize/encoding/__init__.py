"""Encodes many texts at once: as a padded batch for a model, or in bulk for preprocessing."""
