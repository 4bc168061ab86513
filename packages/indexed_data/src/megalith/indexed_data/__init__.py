"""Megatron's .bin/.idx and NVIDIA's HDF5 datasets, and the samples drawn from them."""

from .bert import BertSamples
from .combine import Blend, Concatenation, Mixture, blend_requests, temperature_probabilities
from .corpus import find_files, read_documents
from .dataset import IndexedDataset
from .errors import DataError
from .gpt import GptSamples
from .hdf5 import Hdf5Samples, write_hdf5
from .lines import read_lines, read_pairs
from .markers import MarkerTally
from .pairs import PairSamples
from .preprocess import preprocess
from .recutting import whole_documents
from .sampler import Sampler
from .source import SampleSource
from .span_corruption import SpanCorruptionSamples
from .splits import split_ranges
from .tokenizer_record import TokenizerRecord
from .tools import inspect_dataset, merge_datasets, verify_dataset
from .vocabulary import Vocabulary
from .writer import IndexedDatasetWriter

__all__ = [
    "BertSamples",
    "Blend",
    "Concatenation",
    "DataError",
    "GptSamples",
    "Hdf5Samples",
    "IndexedDataset",
    "IndexedDatasetWriter",
    "MarkerTally",
    "Mixture",
    "PairSamples",
    "SampleSource",
    "Sampler",
    "SpanCorruptionSamples",
    "TokenizerRecord",
    "Vocabulary",
    "blend_requests",
    "find_files",
    "inspect_dataset",
    "merge_datasets",
    "preprocess",
    "read_documents",
    "read_lines",
    "read_pairs",
    "split_ranges",
    "temperature_probabilities",
    "verify_dataset",
    "whole_documents",
    "write_hdf5",
]
