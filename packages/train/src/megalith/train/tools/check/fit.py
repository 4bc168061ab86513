"""Estimates whether a run, with the layout that it sets, fits the memory of its GPUs."""

import torch

from megalith.train.errors import TrainError
from megalith.train.preflight.review import Review
from megalith.train.tools.check.remote import Cards
from megalith.train.tools.plan.listing import GIB, USABLE_SHARE
from megalith.train.tools.plan.memory import fullest_rank
from megalith.train.tools.plan.search import own_placement, workload

_USUAL_GIB = 80


def check_fit(review: Review, cards: Cards) -> tuple[str, list[str]]:
    """Returns a line with the estimate, and any warning. Raises if the user has described GPUs that are too small."""
    config, devices = review.config, review.devices
    card = cards.memory or _own_memory() or _USUAL_GIB
    needed = (
        fullest_rank(own_placement(config, workload(config), devices.ranks, devices.per_node)).total / GIB
    )
    estimate = f"about {needed:,.3g} GiB on the fullest GPU, which has {card:.3g}"
    if needed <= USABLE_SHARE * card:
        return estimate, []
    advice = (
        f"`megalith plan` with these settings and --gpus {devices.ranks} --gpu-memory {card:.3g} lists the layouts "
        "that fit" + ("." if cards.memory else "; if your GPUs are larger, say so with --gpu-memory.")
    )
    if needed > card and (cards.total or cards.memory):
        raise TrainError(f"the run does not fit: it needs {estimate}. {advice}")
    return estimate, [f"The run is unlikely to fit: it needs {estimate}. {advice}"]


def _own_memory() -> float | None:
    return torch.cuda.get_device_properties(0).total_memory / GIB if torch.cuda.is_available() else None
