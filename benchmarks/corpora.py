"""Times the work on large corpora, at one size and at ten times that.

dedup: the whole `megalith preprocess --dedup` command with GPT-2's BPE, on 2 workers, and its peak memory.
ranks: that command on two ranks of one worker, against one rank.
s3: GPT's samples of 2,048 tokens from a local S3 server, with a cold cache. It needs seaweedfs's `weed` on the path.
shards: `megalith check --build-indices` on a blend of many shards, first with no cache and then with it.

The text is made of random stretches of CORPUS, or of Python's own sources. 40% of its documents are duplicates.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import fsspec
import numpy as np
from preprocess import texts_of

from megalith.indexed_data import GptSamples, IndexedDataset, IndexedDatasetWriter, ObjectCache
from megalith.tokenize import load_tokenizer

sys.path.append(str(Path(__file__).parent.parent))
from tests.object_store import environment, free_port, wait_for_port

_VOCABULARY, _SAMPLE, _BATCH, _BATCHES = 50257, 2048, 32, 40


def run(words: list[str], ranks: int = 1) -> tuple[float, float]:
    """Runs a command on so many ranks. Returns the seconds, and the largest process's peak memory in MB."""
    started, peak = time.perf_counter(), 0
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "megalith", *words],
            env=os.environ | {"RANK": str(rank), "WORLD_SIZE": str(ranks)},
            stdout=subprocess.DEVNULL,
        )
        for rank in range(ranks)
    ]
    for process in processes:
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"megalith {words[0]} has failed.")
        peak = max(peak, usage.ru_maxrss)
    return time.perf_counter() - started, peak / 1e3


def preprocessing(corpus: Path | None, megabytes: int) -> list[str]:
    """Writes the text as 8 files, and returns the command that preprocesses them."""
    text, rng, size, recent = " ".join(texts_of(corpus, 3)), random.Random(0), 0, []
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(Path(f"web{number}.jsonl").open("w")) for number in range(8)]
        while size < megabytes * 1e6:
            start = rng.randrange(len(text))
            is_duplicate = recent and rng.random() < 0.4
            recent = [
                *recent[-999:],
                rng.choice(recent) if is_duplicate else text[start : start + rng.randint(500, 8000)],
            ]
            size += rng.choice(files).write(json.dumps({"text": recent[-1]}) + "\n")
    load_tokenizer("openai-community/gpt2").save("gpt2")
    return [
        *"preprocess --input web*.jsonl --tokenizer gpt2 --append-eod --dedup --output-prefix web".split()
    ]


def write_tokens(prefix: str, tokens: int, seed: int = 0) -> None:
    """Writes random documents of 1,000 tokens on average."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(100, 1900, tokens // 1000)
    with IndexedDatasetWriter(prefix, vocab_size=_VOCABULARY) as writer:
        writer.add_documents(
            rng.integers(0, _VOCABULARY, lengths.sum(), np.uint16), lengths, np.ones_like(lengths)
        )


@contextlib.contextmanager
def seaweedfs() -> Iterator[None]:
    """Runs an S3 server on the loopback interface, and points the environment at it."""
    port = free_port()
    os.environ.update(environment(port))
    command = [
        "weed",
        "server",
        "-s3",
        "-dir=.",
        "-ip=127.0.0.1",
        f"-s3.port={port}",
        f"-s3.port.grpc={free_port()}",
    ]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1000", "-volume.max=50"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for_port(port, process)
            fsspec.filesystem("s3").mkdir("corpora")
            yield
        finally:
            process.kill()


def tokens_per_second(megabytes: int) -> float:
    """Uploads a dataset, and returns the rate at which its first batches arrive, as a run's loader asks for them."""
    write_tokens("web", megabytes * 500_000)
    for ending in ("bin", "idx"):
        fsspec.filesystem("s3").put_file(f"web.{ending}", f"corpora/{megabytes}.{ending}")
    dataset = IndexedDataset(f"s3://corpora/{megabytes}", object_cache=ObjectCache(f"cache{megabytes}"))
    samples = GptSamples(
        dataset,
        range(len(dataset)),
        num_samples=None,
        seq_length=_SAMPLE,
        vocab_size=_VOCABULARY,
        seed=0,
        cache_dir=".",
    )
    started = time.perf_counter()
    for batch in np.arange(_BATCHES * _BATCH).reshape(_BATCHES, _BATCH):
        samples.prefetch(batch)
        for micro_batch in np.split(batch, 8):
            samples.batch(micro_batch)
    return _BATCHES * _BATCH * _SAMPLE / (time.perf_counter() - started)


def time_start(shards: int) -> str:
    """Returns how long a run on so many shards of 100,000 tokens takes to check and to index."""
    for shard in range(shards):
        write_tokens(f"{shards}/{shard:04}", 100_000, shard)
    words = f"check gpt-small tokenizer.source=null tokenizer.type=NullTokenizer tokenizer.vocab_size={_VOCABULARY}"
    words += f" data.prefixes={shards} duration.steps=30000 data.cache_dir=indices --build-indices"
    return "{:.1f} s, and then {:.1f} s".format(*(run(words.split())[0] for _ in range(2)))


@click.command(help=__doc__)
@click.argument("work", type=click.Choice(["dedup", "ranks", "s3", "shards"]))
@click.argument("corpus", type=click.Path(exists=True, resolve_path=True, path_type=Path), required=False)
@click.option("--size", default=100, show_default=True, help="The smaller size, in MB or in shards.")
def main(work: str, corpus: Path | None, size: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), contextlib.ExitStack() as stack:
        if work == "s3":
            stack.enter_context(seaweedfs())
        for amount in (size, 10 * size):
            if work == "dedup":
                seconds, memory = run([*preprocessing(corpus, amount), "--workers", "2"])
                print(f"{amount:,} MB: {amount / seconds:.1f} MB/s, {memory:.0f} MB of memory")
            elif work == "ranks":
                words = [*preprocessing(corpus, amount), "--workers", "1"]
                one, two = (run(words, ranks)[0] for ranks in (1, 2))
                print(f"{amount:,} MB: one rank {one:.1f} s, two {two:.1f} s, {one / two:.2f}x")
            elif work == "s3":
                print(f"{amount:,} MB: {tokens_per_second(amount):,.0f} tokens/s")
            else:
                print(f"{amount:,} shards: {time_start(amount)}")


if __name__ == "__main__":
    main()
