"""Data parallelism: where weights and gradients are stored, and how ranks sum the gradients."""
