"""Compiles a model block by block."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from megalith.train import torch_internals
from megalith.train.interfaces.transform import Site, Transform

# Blocks share their code, and so one budget of graphs: for each kind of block, mask and mode.
_VARIANTS = 64


class Compile(Transform):
    """Compiles each block's forward, which leaves the block's hooks outside the graph."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def after_split(self, site: Site) -> None:
        for block in site.layout.blocks:
            block.forward = torch.compile(block.forward, backend=self._backend)

    @contextmanager
    def passes(self) -> Iterator[None]:
        config: Any = torch.compiler.config
        with (
            config.patch(recompile_limit=max(config.recompile_limit, _VARIANTS)),
            torch_internals.recomputing_from_the_default_generator(),
        ):
            yield

    def plain(self) -> AbstractContextManager[object]:
        return torch.compiler.set_stance("force_eager")

    def inference(self) -> AbstractContextManager[object]:
        return torch.compiler.set_stance("force_eager")
