"""Megatron's .bin/.idx and NVIDIA's HDF5 datasets, and the samples drawn from them."""

from .errors import DataError
from .writer import IndexedDatasetWriter

__all__ = ["DataError", "IndexedDatasetWriter"]
