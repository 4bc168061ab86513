"""Saves and restores a running job."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from megalith.models import save_model
from megalith.parallel import World
from megalith.train.job import Job
from megalith.train.progress import Progress
from megalith.train.storage import files
from megalith.train.storage.checkpoints import (
    Checkpoint,
    best_first,
    checkpoint_name,
    list_checkpoints,
    surplus,
)
from megalith.train.storage.files import json_safe
from megalith.train.storage.pretrained import EXPORT
from megalith.train.storage.tensors import save_tensors


class Store:
    """Every rank must call each method."""

    def __init__(self, job: Job, world: World) -> None:
        self._job, self._world = job, world
        self._folder = Path(job.config.run_dir)

    def save(self, tensors: Mapping[str, Tensor], progress: Progress, metrics: dict[str, Any]) -> None:
        """Writes a checkpoint, which appears only when it is complete, and then drops the surplus ones."""
        config = self._job.config
        name = checkpoint_name(config.checkpoint.name, metrics)
        checkpoint = Checkpoint(
            self._folder / "checkpoints" / name, progress, json_safe(metrics), config.model_dump(mode="json")
        )
        draft = files.hidden_twin(checkpoint.path, "partial")
        save_tensors(tensors, draft, alone=self._world.size == 1)
        if self._world.rank == 0:
            checkpoint.write_record(draft)
            self._add_text_handling(draft)
            files.publish(draft, checkpoint.path)
            for old in surplus(list_checkpoints(self._folder), config.checkpoint):
                files.remove(old.path)
        self._world.barrier()

    def best(self) -> Checkpoint | None:
        return next(iter(best_first(list_checkpoints(self._folder), self._job.config.checkpoint)), None)

    def export(self, weights: Mapping[str, Tensor]) -> None:
        """Writes model/: all that prediction and fine-tuning need."""
        if self._world.rank == 0:
            draft = files.hidden_twin(self._folder / EXPORT, "partial")
            shutil.rmtree(draft, ignore_errors=True)
            save_model(self._job.config.model, weights, draft)
            self._add_text_handling(draft)
            files.publish(draft, self._folder / EXPORT)

    def _add_text_handling(self, folder: Path) -> None:
        task = self._job.task
        if task.tokenizer is not None:
            task.tokenizer.save(folder)
        if task.prompts is not None:
            task.prompts.save(folder)
