"""Writes a running job's checkpoints, in the background, and its export."""

import copy
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from megalith.models import LazyWeights, save_model, shapes_of, write_folder
from megalith.parallel import CheckpointError, Shard, World, deal_out, save_shards
from megalith.train._common.atomic import replacing
from megalith.train.checkpoint import archives, checkpoints, exports, files, ranking
from megalith.train.checkpoint.adapters import Adapter
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.frozen import save_frozen
from megalith.train.checkpoint.progress import Progress
from megalith.train.checkpoint.tensors import WEIGHTS, damage_among, read_checkpoint_weights
from megalith.train.errors import TrainError
from megalith.train.model.blueprint import is_built_in
from megalith.train.preflight.job import Job
from megalith.train.preflight.review import validation_digest

logger = logging.getLogger("megalith.train")


class Store:
    """Every rank must call each method. Leaving its context waits for the last write."""

    def __init__(self, job: Job, world: World) -> None:
        self._job, self._ranks = job, world.side_channel
        self._folder = Path(job.config.run_dir)
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._pending: list[Future[None]] = []
        # Rank 0's list, oldest first. Reading every record at each save would make saves ever slower.
        self._saved = checkpoints.list_checkpoints(self._folder) if self._ranks.rank == 0 else []
        self._unconfirmed: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._writer.shutdown()
        if error_type is None:
            self.wait()

    def save(
        self,
        state: Mapping[str, Shard],
        progress: Progress,
        metrics: dict[str, Any],
        callbacks: dict[str, Any],
    ) -> Path:
        """The checkpoint appears only when it is complete. Nothing is deleted until `confirm`."""
        self.wait()
        job, metrics = self._job, files.json_safe(metrics)
        checkpoint = Checkpoint(
            self._folder / "checkpoints" / checkpoints.checkpoint_name(job.config.checkpoint.name, metrics),
            copy.deepcopy(progress),
            metrics,
            job.config.model_dump(mode="json"),
            job.identity(job.is_built_in),
            {},
            list(job.data.files),
            job.trained_tokens,
            job.pretrained_settings,
            validation_digest(job.evaluations),
            callbacks,
            job.inputs,
        )
        # These never change, so the writer needs no copy of them.
        frozen = {key: state[key] for name in job.frozen if (key := WEIGHTS + name) in state}
        state = {key: shard for key, shard in state.items() if key not in frozen}
        # Dealt out first, so that replicas do not each copy the whole state to the host.
        state = {key: state[key] for key in deal_out(state, self._ranks)}
        if job.config.checkpoint.background:
            state = {key: _on_host(shard) for key, shard in state.items()}
        self._unconfirmed = checkpoint.path
        self._run(partial(self._write, state, frozen, checkpoint))
        return checkpoint.path

    def confirm(self) -> None:
        """The newest checkpoint's weights have proved sound, so surplus ones may go."""
        path, self._unconfirmed = self._unconfirmed, None
        if path and self._ranks.rank == 0 and self._job.config.checkpoint.keep >= 0:
            self._run(partial(self._prune, path))

    def wait(self, *, block: bool = True) -> None:
        """Raises if a background write has failed."""
        while self._pending and (block or self._pending[0].done()):
            self._pending.pop(0).result()

    def give_up(self, progress: Progress) -> Checkpoint | None:
        """Sets aside the checkpoints that hold the present, useless weights. Returns the newest that is left.

        One that the run resumed from may be sound under other settings, and a run's only weights always stay.
        """
        self.wait()
        if self._ranks.rank == 0:
            resumed = self._job.resumed
            start = resumed.progress.step if resumed and not resumed.metrics.get("skipped") else -1
            saved = self._still_saved()
            useless = [c for c in saved if c.progress.updates == progress.updates and c.progress.step > start]
            if len(useless) < len(saved) or progress.updates == 0:
                files.set_aside(self._folder, [checkpoint.path for checkpoint in useless])
            self._saved = [checkpoint for checkpoint in saved if checkpoint not in useless]
        return self._ranks.from_first(lambda: self._saved[-1] if self._saved else None)

    def final_checkpoint(self) -> Checkpoint | None:
        """The one to export: the best sound one if that is asked for, or else the newest."""
        self.wait()
        config = self._job.config.checkpoint
        found = self._ranks.from_first(self._still_saved)
        if not config.enabled or not found:
            return None
        if not config.export_best:
            return found[-1]
        for best in ranking.best_first(found, config.monitor, self._job.direction):
            if not (damage := damage_among(best, self._ranks)):
                return best
            if self._ranks.rank == 0:
                logger.warning(f"The checkpoint {best.path} is damaged: {damage}.")
        return found[-1]

    def export(self, checkpoint: Checkpoint | None, weights: Mapping[str, Shard], step: int) -> Path | None:
        """Writes model/ and any archives from a checkpoint, or else from `weights`, a tensor at a time.

        Returns where a user's files went, if any were in the way.
        """
        archive, is_first = None, self._ranks.rank == 0
        steps = step, checkpoint.progress.step if checkpoint else step
        with ExitStack() as stack:
            scratch = self._opened_by_first(partial(files.scratch_in, self._folder), stack)
            if checkpoint is None:
                save_shards(weights, scratch / "weights", self._ranks)
            if is_first and not exports.is_exported(self._folder, *steps):
                whole = read_checkpoint_weights(
                    checkpoint.path if checkpoint else scratch / "weights", verify=False
                )
                with exports.naming(self._folder / exports.EXPORT):
                    identity = self._write_model(whole, scratch / "model")
                    archive = exports.install(scratch / "model", self._folder, *steps, identity)
        if is_first:
            archives.after_export(self._job.config, self._folder / exports.EXPORT)
        return archive

    def _write_model(self, trained: LazyWeights, folder: Path) -> dict[str, str | None]:
        """Returns its identity."""
        job = self._job
        weights: Mapping[str, Tensor] = trained
        for transform in reversed(job.spec.transforms(job.config)):
            weights = transform.export(weights)
        built_in = is_built_in(job.spec, shapes_of(weights))
        if job.spec.config and built_in:
            save_model(job.spec.config, weights, folder)
        else:
            write_folder(
                {"megalith_plugin": job.config.data.model_dump(mode="json")},
                weights,
                folder,
                has_buffers=True,
            )
        if job.frozen and built_in:
            Adapter.of(job.config.model_dump(mode="json"), trained, job.frozen).save(folder)
        self._add_text_handling(folder)
        return job.identity(built_in)

    def _still_saved(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self._saved if checkpoint.path.exists()]

    def _opened_by_first(
        self, place: Callable[[], AbstractContextManager[str | Path]], stack: ExitStack
    ) -> Path:
        """The path that rank 0's context yields, on every rank."""
        return Path(self._ranks.from_first(lambda: stack.enter_context(place())))

    def _run(self, work: Callable[[], None]) -> None:
        if self._job.config.checkpoint.background:
            self._pending.append(self._writer.submit(work))
        else:
            work()

    def _write(self, state: Mapping[str, Shard], frozen: Mapping[str, Shard], checkpoint: Checkpoint) -> None:
        ranks, is_first = self._ranks, self._ranks.rank == 0
        try:
            with ExitStack() as stack:
                if is_first and checkpoint.path.exists():
                    # No checkpoint, or the run would have gone back past it.
                    files.set_aside(self._folder, [checkpoint.path])
                draft = self._opened_by_first(partial(replacing, checkpoint.path), stack)
                save_shards(state, draft, ranks)
                own = {p.name: checkpoints.checksum(p) for p in draft.glob(f"__{ranks.rank}_*")}
                if self._job.frozen:
                    earlier = ranks.from_first(lambda: next(reversed(self._still_saved()), self._job.resumed))
                    own |= save_frozen(frozen, draft, earlier, ranks)
                shares = ranks.decide(own, lambda shares: [shares] + [[]] * (ranks.size - 1))
                if is_first:
                    self._add_text_handling(draft)
                    sums = {name: value for share in shares for name, value in share.items()}
                    others = [p for p in draft.iterdir() if p.is_file() and p.name not in sums]
                    sums |= {p.name: checkpoints.checksum(p) for p in others}
                    checkpoint = replace(checkpoint, checksums=sums)
                    checkpoint.write_record(draft)
        except (CheckpointError, OSError) as error:
            raise TrainError(
                f"the checkpoint of step {checkpoint.progress.step} was not saved: {error}. Free some space for "
                f"{checkpoint.path}, and check that every node reaches it; earlier checkpoints are intact, "
                "and the same command resumes from them."
            ) from error
        ranks.gather(None)  # Whoever reads the folder next finds it settled.
        if is_first:
            self._saved.append(checkpoint)
            archives.after_checkpoint(self._job.config, checkpoint.path)

    def _prune(self, newest: Path) -> None:
        self._saved, config = self._still_saved(), self._job.config.checkpoint
        if self._saved and self._saved[-1].path == newest:  # Otherwise its write failed.
            for old in ranking.surplus(self._saved, config.monitor, self._job.direction, config.keep):
                try:
                    files.remove(old.path)
                except OSError as error:
                    logger.warning(f"The old checkpoint {old.path} could not be deleted ({error.strerror}).")

    def _add_text_handling(self, folder: Path) -> None:
        task = self._job.task
        if task.tokenizer is not None:
            task.tokenizer.save(folder)
        if task.prompts is not None:
            task.prompts.save(folder)


def _on_host(shard: Shard) -> Shard:
    return shard._replace(tensor=shard.tensor.to("cpu", copy=True))
