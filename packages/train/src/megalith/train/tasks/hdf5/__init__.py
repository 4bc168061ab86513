"""Pretraining BERT on HDF5 shards."""
