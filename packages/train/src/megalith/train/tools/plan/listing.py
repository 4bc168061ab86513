"""Formats the output of `megalith plan`: a table of layouts, and the overrides that choose each."""

import json
import math

from megalith.train.config.run import RunConfig
from megalith.train.dialects.settings import Settings
from megalith.train.errors import TrainError
from megalith.train.preflight.tables import table
from megalith.train.tools.plan import search
from megalith.train.tools.plan.placement import Placement
from megalith.train.tools.plan.search import Candidate
from megalith.train.tools.plan.speed import bubble, traffic

GIB = 2**30
USABLE_SHARE = (
    0.85  # The rest is for the CUDA context, NCCL's buffers, fragmentation and the estimate's error.
)
_MOST_ROWS = 8
_HEADINGS = (
    "# Tensor Context Pipeline Data Expert Micro Sharding Recompute Weights Gradients Optimizer Activations "
    "Peak Bubble Sent Time"
)


def list_layouts(settings: Settings, gpus: int, gpu_memory: float, gpus_per_node: int) -> str:
    """Returns the table of the layouts that fit these GPUs, fastest first. `gpu_memory` is in GiB."""
    if not (gpus > 0 and gpus_per_node > 0 and 0 < gpu_memory < math.inf):
        raise TrainError("the numbers of GPUs and their memory must be above 0.")
    per_node, room = min(gpus, gpus_per_node), gpu_memory * GIB * USABLE_SHARE
    if gpus % per_node:
        raise TrainError(f"{gpus} GPUs do not fill nodes of {per_node}; change --gpus or --gpus-per-node.")
    work = search.workload(settings.config)
    own = search.own_placement(settings.config, work, gpus, per_node)
    found = search.fitting_layouts(own, room)
    if not found:
        raise _nothing_fits(own, gpu_memory)

    shown = {str(number): candidate for number, candidate in enumerate(found[:_MOST_ROWS], 1)}
    yours = {"as set": Candidate.of(own)} if search.is_possible(own) else {}
    rows = [_HEADINGS.split(), *([label, *_cells(c, found[0])] for label, c in (shown | yours).items())]
    unused = {
        "Expert": not getattr(work.model, "moe", None),
        "Context": all(row[2] == "1" for row in rows[1:]),
    }
    rows = [[cell for name, cell in zip(rows[0], row, strict=True) if not unused.get(name)] for row in rows]
    prefix = "megalith." if settings.spellings else ""
    lines = [
        f"{work.blueprint.spec.name} with {work.blueprint.parameter_count:,} parameters in {own.precision.dtype}, "
        f"{own.batch.global_size:,} samples of {work.length:,} tokens a step, on {gpus:,} x {gpu_memory:g} GB "
        f"({per_node} a node).",
        "",
        *table(rows),
        "",
        f"Memory is the fullest rank's, in GiB; its parts do not peak together. Up to {room / GIB:.3g} fits.",
        "Sent is the GiB that the busiest rank sends in a step. Time is a rough estimate, relative to the first row.",
    ]
    if work.teacher:
        lines.append(f"Weights include the teacher's {work.teacher.blueprint.parameter_count:,} parameters.")
    if not yours:
        lines.append("The layout as set cannot run on so many GPUs; `megalith check` says why.")
    elif yours["as set"].memory.total > room:
        lines.append("The layout as set does not fit.")
    lines += ["", "Overrides to add to the settings:"]
    for label, candidate in shown.items():
        changes = overrides(settings.config, candidate.place)
        lines.append(f"{label}  {' '.join(prefix + change for change in changes) or 'none'}")
    return "\n".join(lines)


def overrides(config: RunConfig, place: Placement) -> list[str]:
    """Returns the `field=value` arguments that change the config to this placement."""
    hardware = {"devices": place.ranks_per_node, "nodes": place.ranks // place.ranks_per_node}
    wanted = {
        "hardware": config.hardware.model_copy(update=hardware),
        "parallel": place.parallel,
        "memory": place.memory,
        "batch": place.batch,
    }
    return [
        f"{section}.{name}={value if isinstance(value, str) else json.dumps(value)}"
        for section, values in wanted.items()
        for name, value in values
        if value != getattr(getattr(config, section), name)
    ]


def _cells(candidate: Candidate, best: Candidate) -> list[str]:
    """Returns a candidate's row of the table, with its time relative to the best one's."""
    place, layout, memory = candidate.place, candidate.place.parallel, candidate.memory
    return [
        *map(str, (layout.tensor, layout.context)),
        f"{layout.pipeline}" + f"x{layout.virtual_stages}" * (layout.virtual_stages > 1),
        *map(str, (place.data_ranks, layout.expert, place.batch.micro_size)),
        layout.sharding + "/node" * layout.shard_within_node,
        place.memory.recompute,
        *(f"{size / GIB:,.{1 if memory.total >= GIB else 3}f}" for size in memory),
        f"{bubble(place):.1%}",
        f"{sum(traffic(place)) / GIB:,.1f}",
        f"{candidate.seconds / best.seconds:.2f}",
    ]


def _nothing_fits(own: Placement, gpu_memory: float) -> TrainError:
    """Returns the error that says why no layout fits, and how much the leanest needs."""
    leanest = search.leanest_layout(own)
    if leanest is None:
        return TrainError(
            f"no layout deals this model and a batch of {own.batch.global_size:,} out over {own.ranks:,} GPUs; "
            "make `batch.global_size`, and any `batch.ramp`, a multiple of their number."
        )
    return TrainError(
        f"no layout fits {own.ranks:,} x {gpu_memory:g} GB: the leanest needs {leanest.memory.total / GIB:,.3g} GiB "
        f"on a rank, and {USABLE_SHARE:.0%} of a GPU counts as usable. Use more GPUs, or larger ones."
    )
