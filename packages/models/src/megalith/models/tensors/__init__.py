"""Tensors that are read only when needed, and the renaming, merging and tracking that conversions do on them."""
