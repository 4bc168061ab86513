"""Megatron's .bin/.idx and NVIDIA's HDF5 datasets, and the samples drawn from them."""

from megalith.indexed_data._common.columns import Column
from megalith.indexed_data._common.table_formats import table_format
from megalith.indexed_data.duplicates.documents import Documents, find_leaks
from megalith.indexed_data.duplicates.ngrams import count_ngrams_found
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.hdf5.folder import Hdf5Samples, shard_records, write_hdf5
from megalith.indexed_data.indexed.cache import MANY_SHARDS, build_each, user_cache
from megalith.indexed_data.indexed.dataset import IndexedDataset
from megalith.indexed_data.indexed.finding import find_datasets
from megalith.indexed_data.indexed.records import Records, RecordWriter, cached_records
from megalith.indexed_data.indexed.tokenizer_record import TokenizerRecord
from megalith.indexed_data.indexed.writer import IndexedDatasetWriter
from megalith.indexed_data.paths import find_files
from megalith.indexed_data.preprocessing.markers import MarkerTally
from megalith.indexed_data.preprocessing.preprocess import preprocess
from megalith.indexed_data.preprocessing.ranks import launched_process
from megalith.indexed_data.reading.annotated import is_conll, read_conll, read_squad
from megalith.indexed_data.reading.corpus import read_documents
from megalith.indexed_data.reading.lines import read_lines, read_pairs, read_text, stream_lines, stream_pairs
from megalith.indexed_data.reading.tables import (
    TableRow,
    class_names,
    column_names,
    read_cell,
    read_inputs,
    read_table,
    read_texts,
    stream_inputs,
)
from megalith.indexed_data.samples.bert import BertSamples
from megalith.indexed_data.samples.combine import (
    Blend,
    Concatenation,
    Mixture,
    blend_requests,
    temperature_probabilities,
)
from megalith.indexed_data.samples.fim import FillInTheMiddle
from megalith.indexed_data.samples.gpt import GptSamples
from megalith.indexed_data.samples.pairs import PairSamples, pair_batch
from megalith.indexed_data.samples.phases import BlendPhase, BlendPlan
from megalith.indexed_data.samples.recutting import whole_documents
from megalith.indexed_data.samples.sampler import Sampler
from megalith.indexed_data.samples.source import SampleSource, prefetch
from megalith.indexed_data.samples.span_corruption import SpanCorruptionSamples
from megalith.indexed_data.samples.splits import split_ranges
from megalith.indexed_data.samples.vocabulary import Vocabulary
from megalith.indexed_data.storage.object_cache import ObjectCache
from megalith.indexed_data.storage.urls import OutageError, Url, check_no_credentials, is_url
from megalith.indexed_data.tools import inspect_dataset, merge_datasets, tokenizer_records, verify_dataset

__all__ = [
    "MANY_SHARDS",
    "BertSamples",
    "Blend",
    "BlendPhase",
    "BlendPlan",
    "Column",
    "Concatenation",
    "DataError",
    "Documents",
    "FillInTheMiddle",
    "GptSamples",
    "Hdf5Samples",
    "IndexedDataset",
    "IndexedDatasetWriter",
    "MarkerTally",
    "Mixture",
    "ObjectCache",
    "OutageError",
    "PairSamples",
    "RecordWriter",
    "Records",
    "SampleSource",
    "Sampler",
    "SpanCorruptionSamples",
    "TableRow",
    "TokenizerRecord",
    "Url",
    "Vocabulary",
    "blend_requests",
    "build_each",
    "cached_records",
    "check_no_credentials",
    "class_names",
    "column_names",
    "count_ngrams_found",
    "find_datasets",
    "find_files",
    "find_leaks",
    "inspect_dataset",
    "is_conll",
    "is_url",
    "launched_process",
    "merge_datasets",
    "pair_batch",
    "prefetch",
    "preprocess",
    "read_cell",
    "read_conll",
    "read_documents",
    "read_inputs",
    "read_lines",
    "read_pairs",
    "read_squad",
    "read_table",
    "read_text",
    "read_texts",
    "shard_records",
    "split_ranges",
    "stream_inputs",
    "stream_lines",
    "stream_pairs",
    "table_format",
    "temperature_probabilities",
    "tokenizer_records",
    "user_cache",
    "verify_dataset",
    "whole_documents",
    "write_hdf5",
]
