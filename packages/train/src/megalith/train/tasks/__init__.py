"""A task gives the trainer a model's config, samples to train on, and sets to evaluate."""

from megalith.train.config.data import Hdf5Data, IndexedData
from megalith.train.config.run import RunConfig
from megalith.train.storage.checkpoints import Checkpoint
from megalith.train.tasks.base import Task
from megalith.train.tasks.hdf5 import Hdf5Task
from megalith.train.tasks.pairs import PairTask
from megalith.train.tasks.pretraining import PretrainingTask


def open_task(config: RunConfig, resumed: Checkpoint | None) -> Task:
    """Opens and checks the tokenizer and the data. `config.batch.global_size` must be set."""
    if isinstance(config.data, IndexedData):
        return PretrainingTask(config, config.data, resumed)
    if isinstance(config.data, Hdf5Data):
        return Hdf5Task(config, config.data, resumed)
    return PairTask(config, config.data, resumed)
