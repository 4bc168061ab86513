"""Puts the ranks' findings into words, with what to do about each failure."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from megalith.parallel import ClusterError, PeerError, is_first_process
from megalith.train.config.run import HardwareConfig
from megalith.train.errors import TrainError
from megalith.train.preflight.hardware import choose_devices
from megalith.train.preflight.tables import table
from megalith.train.tools.doctor.examination import Examination, Findings, describe_versions, examine
from megalith.train.tools.doctor.kernels import WRONG

# Of the median. Healthy cards differ by a few per cent, and processors that share a machine by far more.
_SLOW_SHARE = {"cuda": 0.8, "cpu": 0.5}
_SLOW_LINK_SHARE = 0.5
_OPTIONS = {"`hardware.devices`": "--devices", "`hardware.nodes`": "--nodes"}


class Diagnosis(NamedTuple):
    """The report of `megalith doctor`, and the failures in it."""

    text: str
    failures: list[str]
    is_mine_to_show: bool
    """False where another process of the job has the same to say."""


def diagnose(folder: Path | None, devices: int | None, nodes: int, timeout: float) -> Diagnosis:
    """Starts the ranks, examines each, and returns the report. A failure to start is reported too."""
    try:
        chosen = choose_devices(HardwareConfig(devices=devices, nodes=nodes))
        found = chosen.run(examine, chosen, folder, timeout, wait_seconds=timeout)
    except (TrainError, ClusterError, PeerError) as error:
        failure = str(error)
        for field, option in _OPTIONS.items():
            failure = failure.replace(field, option)
        return Diagnosis(_page({"Versions": [describe_versions("cpu")]}, [failure], []), [failure], True)
    ranks, failures = found.ranks, [*_failures(found, chosen.kind)]
    shared = f"Every rank can write to {folder}, and they all see the same files."
    sections = {
        "Versions": _by_value(rank.versions for rank in ranks),
        "Devices": _by_value(rank.card for rank in ranks),
        "Compiler": _by_value(
            rank.missing_tool or f"{rank.compiler}, and Python's headers" for rank in ranks
        ),
        "Attention": _by_value(map(_describe_attention, ranks)),
        "Speed": _speeds(ranks),
        "Folder": [shared] if folder and not found.folder_problem else [],
    }
    return Diagnosis(
        _page(sections, failures, [*_warnings(found, chosen.kind)]), failures, is_first_process()
    )


def _page(sections: dict[str, list[str]], failures: list[str], warnings: list[str]) -> str:
    """Returns the report's text: each section that has lines, and then the warnings and failures."""
    sections = sections | {
        "Warnings": warnings,
        "Failures": [text[:1].upper() + text[1:] for text in failures],
    }
    blocks = [
        "\n".join([title, *(textwrap.indent(line, "  ") for line in lines)])
        for title, lines in sections.items()
        if lines
    ]
    return "\n\n".join(blocks + ["No failures."] * (not failures))


def _by_value(values: Iterable[str]) -> list[str]:
    """Returns a line for each different value, with the ranks that have it unless all do."""
    holders = defaultdict(list)
    for rank, value in enumerate(values):
        holders[value].append(rank)
    return (
        [*holders] if len(holders) == 1 else [f"{_name(ranks)}: {value}" for value, ranks in holders.items()]
    )


def _name(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + f" and {len(ranks) - 8} more" * (len(ranks) > 8)
    return f"Rank{'s' * (len(ranks) > 1)} {listed}"


def _describe_attention(rank: Findings) -> str:
    working = ", ".join(name for name, problem in rank.attention.items() if problem is None)
    broken = [f"{name} does not: {problem}" for name, problem in rank.attention.items() if problem]
    return "\n".join([f"These work: {working or 'none'}", *broken])


def _speeds(ranks: list[Findings]) -> list[str]:
    """Returns the lines of a table with each rank's speed of matrix products and of all-reduces."""
    rows = [
        [
            "Rank",
            "Host",
            "Cores",
            "Product, TFLOP/s",
            *(f"All-reduce over {who}, GB/s" for who in ranks[0].sums),
        ]
    ]
    for number, rank in enumerate(ranks):
        sums = (f"{speed / 1e9:.3g}" for speed in rank.sums.values())
        rows.append([str(number), rank.host, str(rank.cores), f"{rank.flops / 1e12:.3g}", *sums])
    return table(rows, left=2)


def _failures(found: Examination, device_type: str) -> Iterator[str]:
    """Yields a message for each fault: an unshared folder, mixed versions, wrong results, or a slow rank or link."""
    ranks = found.ranks
    if found.folder_problem:
        yield found.folder_problem
    if len({rank.versions for rank in ranks}) > 1:
        yield "the ranks have different versions; use one environment or container on every node."
    if wrong := [number for number, rank in enumerate(ranks) if not rank.sums_are_right]:
        yield f"{_name(wrong)}: an all-reduce gave a wrong sum. Have the GPUs and the network checked before you train."
    if wrong := [number for number, rank in enumerate(ranks) if WRONG in rank.attention.values()]:
        yield f"{_name(wrong)}: an attention kernel {WRONG}. Try another build of torch, or have the card checked."
    usual = median_high(rank.flops for rank in ranks)
    for number, rank in enumerate(ranks):
        if rank.flops < _SLOW_SHARE[device_type] * usual:
            yield (
                f"rank {number} on {rank.host} is slow: its matrix products run at {rank.flops / usual:.0%} of the "
                "median, and every step waits for the slowest rank. Look there for another job, or for throttling "
                "(`nvidia-smi -q -d PERFORMANCE`), or leave that node out."
            )
    if "its node" in ranks[0].sums:
        usual = median_high(rank.sums["its node"] for rank in ranks)
        for rank in ranks[:: found.ranks_per_node]:
            if (share := rank.sums["its node"] / usual) < _SLOW_LINK_SHARE:
                yield (
                    f"the links within {rank.host} are slow: its all-reduce runs at {share:.0%} of the median. "
                    "Check `nvidia-smi topo -m` and `nvidia-smi nvlink -s` there, or leave that node out."
                )


def _warnings(found: Examination, device_type: str) -> Iterator[str]:
    """Yields a message for each thing that would slow a GPU run: no compiler, idle GPUs, or too few cores."""
    if device_type != "cuda":
        return
    if any(rank.missing_tool or rank.attention.get("compiled") for rank in found.ranks):
        yield "Compiling does not work everywhere. Mend what is named above, or train with hardware.compile=false."
    if found.idle_gpus:
        yield f"{found.idle_gpus} GPUs have no rank. Start one process for each node, or one for each GPU."
    if starved := [number for number, rank in enumerate(found.ranks) if rank.cores < 2]:
        yield f"{_name(starved)}: one core cannot feed a GPU. Give srun --cpus-per-task, or mpirun --bind-to none."
