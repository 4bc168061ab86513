"""Writes a running job's checkpoints, in the background, and its export."""

import copy
import logging
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from megalith.models import save_model
from megalith.parallel import CheckpointError, Shard, World, save_shards
from megalith.train.errors import TrainError
from megalith.train.job import Job
from megalith.train.progress import Progress
from megalith.train.storage import archives, checkpoints, files
from megalith.train.storage.checkpoints import Checkpoint
from megalith.train.storage.pretrained import EXPORT
from megalith.train.storage.tensors import damage_among, read_checkpoint_weights

logger = logging.getLogger("megalith.train")


class Store:
    """Every rank must call each method. Leaving its context waits for the last write."""

    def __init__(self, job: Job, world: World) -> None:
        self._job, self._ranks = job, world.side_channel()
        self._folder = Path(job.config.run_dir)
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._writer.shutdown()
        if error_type is None:
            self.wait()

    def save(self, state: Mapping[str, Shard], progress: Progress, metrics: dict[str, Any]) -> None:
        """The checkpoint appears only when it is complete, and only then are surplus ones deleted."""
        self.wait()
        config = self._job.config
        path = self._folder / "checkpoints" / checkpoints.checkpoint_name(config.checkpoint.name, metrics)
        settings, identity = config.model_dump(mode="json"), self._job.task.identity()
        checkpoint = Checkpoint(
            path, copy.deepcopy(progress), files.json_safe(metrics), settings, identity, {}
        )
        if config.checkpoint.background:
            snapshot = {
                key: shard._replace(tensor=shard.tensor.to("cpu", copy=True)) for key, shard in state.items()
            }
            self._writing = self._writer.submit(self._write, snapshot, checkpoint)
        else:
            self._write(state, checkpoint)

    def wait(self, *, block: bool = True) -> None:
        """Raises if the background write has failed."""
        if self._writing and (block or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def final_checkpoint(self) -> Checkpoint | None:
        """The one to export: the best sound one if that is asked for, or else the newest."""
        self.wait()
        config, found = self._job.config.checkpoint, checkpoints.list_checkpoints(self._folder)
        if not config.enabled or not found:
            return None
        for best in checkpoints.best_first(found, config) if config.export_best else ():
            if not (damage := damage_among(best, self._ranks)):
                return best
            if self._ranks.rank == 0:
                logger.warning(f"The checkpoint {best.path} is damaged: {damage}.")
        return found[-1]

    def export(self, checkpoint: Checkpoint | None, weights: Mapping[str, Shard]) -> None:
        """Writes model/ and any archives from a checkpoint, or else from `weights`, a tensor at a time."""
        scratch = files.hidden_twin(self._folder / "weights", "partial")
        if checkpoint is None:
            save_shards(weights, scratch, self._ranks)
        if self._ranks.rank == 0:
            draft = files.hidden_twin(self._folder / EXPORT, "partial")
            whole = read_checkpoint_weights(checkpoint.path if checkpoint else scratch, verify=False)
            save_model(self._job.config.model, whole, draft)
            self._add_text_handling(draft)
            files.publish(draft, self._folder / EXPORT)
            files.remove(scratch)
            archives.after_export(self._job.config, self._folder / EXPORT)

    def _write(self, state: Mapping[str, Shard], checkpoint: Checkpoint) -> None:
        draft, ranks = files.hidden_twin(checkpoint.path, "partial"), self._ranks
        try:
            save_shards(state, draft, ranks)
            sums = ranks.gather(
                {path.name: checkpoints.checksum(path) for path in draft.glob(f"__{ranks.rank}_*")}
            )
            if ranks.rank == 0:
                self._publish(
                    draft, checkpoint, {name: value for share in sums for name, value in share.items()}
                )
        except (CheckpointError, OSError) as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise TrainError(
                f"the checkpoint of step {checkpoint.progress.step} was not saved: {error}. Free some space; "
                "earlier checkpoints are intact, and the same command resumes from them."
            ) from error
        ranks.gather(None)  # Whoever reads the folder next finds it settled.
        if ranks.rank == 0:
            archives.after_checkpoint(self._job.config, checkpoint.path)

    def _publish(self, draft: Path, checkpoint: Checkpoint, sums: dict[str, str]) -> None:
        self._add_text_handling(draft)
        sums |= {path.name: checkpoints.checksum(path) for path in draft.iterdir() if path.name not in sums}
        replace(checkpoint, checksums=sums).write_record(draft)
        files.publish(draft, checkpoint.path)
        for old in checkpoints.surplus(
            checkpoints.list_checkpoints(self._folder), self._job.config.checkpoint
        ):
            files.remove(old.path)

    def _add_text_handling(self, folder: Path) -> None:
        task = self._job.task
        if task.tokenizer is not None:
            task.tokenizer.save(folder)
        if task.prompts is not None:
            task.prompts.save(folder)
