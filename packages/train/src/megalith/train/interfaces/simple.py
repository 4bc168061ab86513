"""`SimpleTask`, which trains a plain module on a map-style dataset with a loss for each sample."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Order, Rows, Samples, TrainingData
from megalith.train.interfaces.evaluation import Direction, Evaluation, Part, Runner
from megalith.train.interfaces.randomness import seed_all
from megalith.train.interfaces.spec import Layout, ModelSpec, Prepared
from megalith.train.interfaces.task import Task
from megalith.train.torch_internals import share_contents


class SimpleTask(Task):
    """Trains the module of `build_model` on `dataset` by `loss`. Checkpoints keep the module's own parameter names."""

    metrics: Mapping[str, Direction] = {}
    """What `measure` returns, each with the direction that is better: "min" or "max"."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Returns the module on the CPU, with its initial weights. Parameters without `requires_grad` are frozen."""

    @abstractmethod
    def dataset(self, part: Literal["train", "validation", "test"]) -> Any:
        """Returns the part's dataset, which is anything with `len` and `[i]`, or None if the task has no such part.

        An item may draw from the global generators, which are seeded by its index and its epoch.
        """

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Tensor:
        """Returns each sample's loss, [batch, ...], as `reduction="none"` does. Further dimensions are averaged."""

    def measure(self, model: Any, batch: Any) -> Mapping[str, Tensor]:
        """Returns a [batch] tensor for each of `metrics`. Their means over an evaluation are logged."""
        return {}

    def collate(self, items: list[Any]) -> Any:
        """Joins items into a batch, by default as a DataLoader does."""
        return default_collate(items)

    def blocks(self, model: Any) -> Sequence[nn.Module]:
        """Returns the layers to shard, recompute and compile one by one."""
        return []

    def model(self) -> ModelSpec:
        """Returns the spec that wraps the module and its loss."""
        return _Spec(self)

    def training_data(self) -> TrainingData:
        """Returns the items of the dataset "train", epoch by epoch."""
        if (items := self._items("train")) is None:
            raise TrainError(
                f'{type(self).__name__}.dataset("train") gives None; there is nothing to train on.'
            )
        return _Epochs(items, self.config)

    def evaluations(self, part: Part) -> Sequence[Evaluation]:
        """Returns one evaluation of the part's dataset, or none if there is no such dataset."""
        items = self._items(part)
        return [] if items is None else [_Measured(items, self)]

    def _items(self, part: Literal["train", "validation", "test"]) -> "DatasetItems | None":
        """Returns the part's dataset as samples, and raises if it is empty or cannot be indexed."""
        if (dataset := self.dataset(part)) is None:
            return None
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            raise TrainError(
                f'{type(self).__name__}.dataset("{part}") gives an empty or unindexed {type(dataset).__name__}; '
                "it needs `len` and `[i]`, and no DataLoader around it."
            )
        return DatasetItems(dataset, self.collate, self.config.seed, len(part))


class DatasetItems:
    """Gives a dataset's items as batches. The index `epoch * length + i` stands for item i in that epoch.

    It seeds the global generators for each item, so it must not run in a thread beside a training step.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], *entropy: int) -> None:
        self._dataset, self._collate, self._entropy = dataset, collate, entropy

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, indices: np.ndarray) -> dict[str, Any]:
        """Returns the collated items as `batch`, and their number as `size`."""
        items = []
        for index in indices.tolist():
            seed_all(*self._entropy, index)
            items.append(self._dataset[index % len(self)])
        try:
            return {"batch": self._collate(items), "size": len(items)}
        except (RuntimeError, TypeError) as error:
            raise TrainError(
                f"the items make no batch ({error}); the task's `collate` must join them."
            ) from error


class _Epochs(Rows):
    """Adds the epoch to each index, so that an item's random draws differ between epochs."""

    def samples(self, requests: Sequence[int]) -> tuple[Samples, Order]:
        return self._source, self

    def take(self, position: int, size: int) -> tuple[np.ndarray, int]:
        (indices, after), length = self._sampler.take(position, size), self.epoch_length()
        return indices + (after - 1) // length * length, after


class _WithLoss(nn.Module):
    """Wraps the user's module so that it returns the summed loss. Parameter names get no prefix from the wrapper."""

    def __init__(self, network: nn.Module, task: SimpleTask) -> None:
        super().__init__()
        share_contents(self, network)
        vars(self)["parts"] = network, task

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        vars(self)["parts"][0].train(mode)
        return self

    def forward(self, batch: Any, size: int) -> dict[str, Tensor]:
        network, task = vars(self)["parts"]
        return {"loss": _each(task.loss(network, batch), size, f"{type(task).__name__}.loss").sum()}


class _Spec(ModelSpec):
    """Describes a `SimpleTask`'s module to the trainer."""

    def __init__(self, task: SimpleTask) -> None:
        self._task = task

    @property
    def name(self) -> str:
        return f"{type(self._task).__name__}'s model"

    def build(self) -> nn.Module:
        network = self._task.build_model()
        return _WithLoss(network, self._task) if isinstance(network, nn.Module) else network

    def prepare(self, batch: dict[str, Any]) -> Prepared:
        return Prepared(batch, {"loss": batch["size"]})

    def layout(self, model: _WithLoss) -> Layout:
        return Layout(blocks=list(self._task.blocks(vars(model)["parts"][0])))


class _Measured(Evaluation):
    """Logs the loss and the means of a `SimpleTask`'s `measure`."""

    def __init__(self, items: DatasetItems, task: SimpleTask) -> None:
        super().__init__(items)
        self.metrics, self._task = task.metrics, task
        if not task.metrics and type(task).measure is not SimpleTask.measure:
            raise TrainError(
                f"{type(task).__name__} defines `measure`, so it must list the names in `metrics`."
            )

    def score(self, runner: Runner) -> dict[str, float]:
        parts = runner.outputs(self, self._measure) if self.metrics else [{}]
        return {name: torch.cat([part[name] for part in parts]).double().mean().item() for name in parts[0]}

    def _measure(self, model: _WithLoss, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the task's `measure` of a batch, after checking that it has values for each sample."""
        found = self._task.measure(vars(model)["parts"][0], inputs["batch"])
        method = f"{type(self._task).__name__}.measure"
        return {name: _each(values, inputs["size"], method) for name, values in found.items()}


def _each(values: Any, size: int, method: str) -> Tensor:
    """Returns one value for each sample, [size], and raises if `values` has no such dimension.

    A single number could be a mean or a sum, and a wrong guess would make the result depend on the layout.
    """
    if not (isinstance(values, Tensor) and values.shape[:1] == (size,)):
        found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise TrainError(
            f'{method} must give a value for each of the {size} samples, as reduction="none" does, but gives {found}.'
        )
    return values.float().reshape(size, -1).mean(1)
