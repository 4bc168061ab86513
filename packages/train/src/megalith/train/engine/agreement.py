"""Checks before the first step that all ranks have the same settings, checkpoint and run folder."""

import os
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from megalith.parallel import Peers, first_difference
from megalith.train.checkpoint.files import scratch_in
from megalith.train.config.fields import flatten
from megalith.train.errors import TrainError
from megalith.train.preflight.job import Job

# Paths and devices may differ from node to node. These sections may not.
_SHARED_SECTIONS = {"seed", "model", "batch", "duration", "optimizer", "schedule", "precision", "parallel"}
_SHARED_SECTIONS |= {"validation", "checkpoint", "callbacks"}
# A network file system may take a moment to show another machine's file.
_PATIENCE_SECONDS = 10


def shared_facts(job: Job) -> dict[str, Any]:
    """Returns the values that must be equal on every rank, under the names that a message would use."""
    settings = flatten(job.config.model_dump(mode="json", include=_SHARED_SECTIONS))
    return {
        # Each launcher took the size of the job from its own node.
        "the number of ranks on a node": job.devices.node and job.devices.per_node,
        **settings,
        "the training data's digest": [file.digest for file in job.data.files],
    }


def other_checkpoint(job: Job, ranks: Peers) -> str | None:
    """Returns a message if the ranks would resume different checkpoints. Every rank must call it."""
    found = job.resumed and f"{job.resumed.path.name} ({job.resumed.checksums['.metadata']})"
    return first_difference(ranks, {"the checkpoint to resume": found or "none"})


def check_shared_folder(folder: Path, ranks: Peers) -> None:
    """Raises on every rank unless all see the same folder, and can write to it. Makes it if need be."""
    with ExitStack() as stack:

        def make_probe() -> str:
            folder.mkdir(parents=True, exist_ok=True)
            return Path(stack.enter_context(scratch_in(folder))).name

        probe = folder / ranks.from_first(make_probe)
        problem = None if _appears(probe) else "does not see what rank 0 writes there"
        try:
            if not problem:
                (probe / str(ranks.rank)).touch()
        except OSError as error:
            problem = f"cannot write there ({error.strerror})"

        def judge(reports: list[tuple[str, str | None]]) -> list[None]:
            """Raises on rank 0 unless it sees the probe file of every rank."""
            for rank, (host, problem) in enumerate(reports):
                if problem or not _appears(probe / str(rank)):
                    raise TrainError(
                        f"the nodes must share the folder {folder}, but rank {rank} on {host} "
                        f"{problem or 'writes what rank 0 does not see'}. Choose a folder on a file system that "
                        "all nodes mount, such as NFS or Lustre."
                    )
            return [None] * ranks.size

        ranks.decide((socket.gethostname(), problem), judge)


def _appears(path: Path) -> bool:
    """Returns whether a path exists, allowing some seconds for a network file system to show it."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not os.path.lexists(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
        for parent in reversed(path.absolute().parents):
            with suppress(OSError), os.scandir(parent):  # Opening a folder makes NFS ask its server again.
                pass
    return True
