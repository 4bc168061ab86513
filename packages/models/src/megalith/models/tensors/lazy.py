"""Weights that are read one tensor at a time, so that no process needs room for a whole model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class LazyTensor:
    """Holds a tensor's shape, and a function that reads its values."""

    shape: Shape
    read: Callable[[], "Tensor"]

    def then(
        self, change: Callable[["Tensor"], "Tensor"], shape: Sequence[int] | None = None
    ) -> "LazyTensor":
        """Returns a tensor that applies `change` when it is read. Give its shape if that changes too."""
        return LazyTensor(self.shape if shape is None else tuple(shape), lambda: change(self.read()))

    def rows(self, start: int, stop: int) -> "LazyTensor":
        """Returns the rows from `start` up to `stop`."""
        return self.then(lambda tensor: tensor[start:stop], (stop - start, *self.shape[1:]))

    def transposed(self) -> "LazyTensor":
        """Returns the transposed matrix. A vector stays as it is."""
        return self.then(lambda tensor: tensor.t(), self.shape[::-1])


Tensors = dict[str, LazyTensor]


class LazyWeights(Mapping[str, "Tensor"]):
    """Reads a tensor each time it is asked for, and keeps none. `tensors` has the shapes."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self.tensors = dict(tensors)

    def __getitem__(self, name: str) -> "Tensor":
        return self.tensors[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def as_lazy(weights: Mapping[str, "Tensor"]) -> Tensors:
    """Returns the weights as `LazyTensor`s, without reading any that are lazy already."""
    if isinstance(weights, LazyWeights):
        return weights.tensors
    return {
        name: LazyTensor(tuple(weights[name].shape), partial(weights.__getitem__, name)) for name in weights
    }


def shapes_of(weights: Mapping[str, "Tensor"]) -> dict[str, Shape]:
    """Returns the shape of each weight, without reading any that are lazy."""
    return {name: tuple(tensor.shape) for name, tensor in as_lazy(weights).items()}
