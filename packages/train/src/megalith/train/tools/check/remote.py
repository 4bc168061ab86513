"""Reviews a run that may be meant for another machine."""

import logging
from functools import partial
from typing import NamedTuple

from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.preflight.hardware import Devices, choose_devices
from megalith.train.preflight.layouts import fewest_ranks
from megalith.train.preflight.plugins import Given
from megalith.train.preflight.review import Review, review_run
from megalith.train.preflight.settling import devices_elsewhere

logger = logging.getLogger("megalith.train")


class Cards(NamedTuple):
    """Holds what the user has said of the job's GPUs."""

    total: int | None = None
    memory: float | None = None
    """The GiB of each GPU."""
    per_node: int | None = None


def review_anywhere(
    config: RunConfig, cards: Cards, given: Given = Given(), *, check_outputs: bool = True
) -> Review:
    """Reviews a run on the GPUs that `cards` counts, or else on this machine's devices if they can run it.

    Otherwise it assumes the devices that the settings ask for, and warns of that.
    """
    review = partial(review_run, config, given=given, check_outputs=check_outputs)
    hardware = config.hardware
    if gpus := cards.total:
        usual = -(-gpus // hardware.nodes) if hardware.nodes > 1 else 8
        return review(Devices("cuda", gpus, min(gpus, cards.per_node or usual)), runs_here=False)
    if cards.per_node:
        raise TrainError("--gpus-per-node needs --gpus too.")
    if hardware.accelerator == "cpu" and hardware.nodes == 1:
        return review()
    try:
        devices: Devices | None = choose_devices(hardware)
    except TrainError:
        devices = None
    if devices and (hardware.devices is not None or devices.ranks >= fewest_ranks(config.parallel)):
        return review(devices)
    devices = devices_elsewhere(config)
    logger.warning(
        f"This machine could not start the run, so {devices.describe()} elsewhere "
        f"{'are' if devices.ranks > 1 else 'is'} assumed; --gpus N gives another number."
    )
    return review(devices, runs_here=False)
