"""Drops low-quality and nearly duplicate documents with datatrove, and writes files that `megalith preprocess` reads.

Usage: python examples/datatrove_clean.py INPUT_FOLDER OUTPUT_FOLDER [TASKS]
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup
from datatrove.pipeline.filters import GopherQualityFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.hashing import HashConfig


def clean(source: str, output: str, tasks: int) -> None:
    """Writes the documents that are kept to `output`/text, and datatrove's working files beside that."""
    good, signatures, buckets, repeats = (
        f"{output}/{name}" for name in ("good", "signatures", "buckets", "repeats")
    )
    # datatrove's default hash function does not work with the latest xxhash.
    minhash = dedup.MinhashConfig(hash_config=HashConfig(hash_fc="sha1"))
    stages = [
        (tasks, [JsonlReader(source), GopherQualityFilter(), JsonlWriter(good)]),
        (tasks, [JsonlReader(good), dedup.MinhashDedupSignature(signatures, minhash)]),
        (minhash.num_buckets, [dedup.MinhashDedupBuckets(signatures, buckets, config=minhash)]),
        (1, [dedup.MinhashDedupCluster(buckets, repeats, minhash)]),
        (tasks, [JsonlReader(good), dedup.MinhashDedupFilter(repeats), JsonlWriter(f"{output}/text")]),
    ]
    for number, (count, steps) in enumerate(stages):
        LocalPipelineExecutor(steps, count, workers=tasks, logging_dir=f"{output}/logs/{number}").run()


if __name__ == "__main__":
    clean(sys.argv[1], sys.argv[2], int(sys.argv[3]) if len(sys.argv) > 3 else 1)
