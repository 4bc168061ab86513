"""Megatron's .bin/.idx and NVIDIA's HDF5 datasets, and the samples drawn from them."""
