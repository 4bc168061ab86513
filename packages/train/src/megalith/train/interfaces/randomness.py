"""The global generators of torch, NumPy and Python, which anyone's model or dataset may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from megalith.train.devices import keeping_generators, seed_device

_CPU = torch.device("cpu")


def seed_all(*entropy: int, device: torch.device = _CPU) -> None:
    """Seeds all the generators, and that of `device`, from some integers."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)
    seed_device(device, seed)


@contextmanager
def keeping_random_state(device: torch.device = _CPU) -> Iterator[None]:
    """Restores all the generators, and that of `device`, on leaving."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with keeping_generators(device):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
