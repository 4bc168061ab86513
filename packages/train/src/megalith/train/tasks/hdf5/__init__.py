"""Pretraining BERT on HDF5 shards."""

from megalith.train.config.registry import TaskContents

CONTENTS = TaskContents(settings="settings:Hdf5Data", task="task:Hdf5Task")
