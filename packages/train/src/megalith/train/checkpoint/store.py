"""Writes a running job's checkpoints, in the background, and exports its final model."""

import copy
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

from megalith.models import LazyWeights
from megalith.parallel import CheckpointError, Shard, World, deal_out, save_shards
from megalith.train._common.atomic import replacing
from megalith.train.checkpoint import archives, checkpoints, exports, files
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.progress import Progress
from megalith.train.checkpoint.run_folder import best_first, surplus
from megalith.train.checkpoint.tensors import WEIGHTS, damage_among, read_checkpoint_weights, save_frozen
from megalith.train.checkpoint.uploader import Uploader
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError

logger = logging.getLogger("megalith.train")


class StoredJob(Protocol):
    """Declares what a `Store` needs of the job that it saves. `preflight.job.Job` provides it."""

    @property
    def config(self) -> RunConfig:
        """Returns the run's settled config."""

    @property
    def resumed(self) -> Checkpoint | None:
        """Returns the checkpoint that the run resumed from, if any."""

    @property
    def frozen(self) -> frozenset[str]:
        """Returns the names of the weights that training never changes."""

    @property
    def direction(self) -> str:
        """Returns "min" or "max", whichever is better for the monitored value."""

    def checkpoint_record(
        self, path: Path, progress: Progress, metrics: dict[str, Any], callbacks: dict[str, Any]
    ) -> Checkpoint:
        """Returns the record of a checkpoint of this job, without the checksums of its files."""

    def write_model(
        self, trained: LazyWeights, folder: Path, checkpoint: Checkpoint | None
    ) -> dict[str, str | None]:
        """Writes the model into a new folder, and returns its identity. The weights are any `checkpoint`'s."""

    def save_beside_tensors(self, folder: Path) -> None:
        """Writes the tokenizer, the prompt format and the task's own files, where it has them."""


class Store:
    """Saves and prunes one job's checkpoints. Every rank must call each method.

    Leaving its context waits for the last write, and for the last upload to any mirror.
    """

    def __init__(self, job: StoredJob, world: World) -> None:
        self._job, self._ranks = job, world.side_channel
        self._folder = Path(job.config.run_dir)
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._pending: list[Future[None]] = []
        # Rank 0's list, oldest first. Reading every record at each save would make saves ever slower.
        self._saved = checkpoints.list_checkpoints(self._folder) if self._ranks.rank == 0 else []
        self._unconfirmed: Path | None = None
        mirror = job.config.checkpoint.mirror if self._ranks.rank == 0 else None
        self._uploader = Uploader(mirror, self._folder, self._saved, self._surplus) if mirror else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Waits for the last write and upload, and raises their errors unless another error is on its way."""
        self._writer.shutdown()
        # A run that has failed still uploads what it saved, but one that was interrupted ends at once.
        waits = error_type is None or issubclass(error_type, Exception)
        problem = self._uploader.finish(waits=waits) if self._uploader else None
        if error_type is None:
            self.wait()
            if problem:
                raise TrainError(problem)
        elif problem:
            logger.warning(problem)

    def save(
        self,
        state: Mapping[str, Shard],
        progress: Progress,
        metrics: dict[str, Any],
        callbacks: dict[str, Any],
    ) -> Path:
        """Starts to write a checkpoint, and returns its path. It appears only when it is complete.

        No older checkpoint is deleted until `confirm` is called.
        """
        self.wait()
        job, metrics = self._job, files.json_safe(metrics)
        path = self._folder / "checkpoints" / checkpoints.checkpoint_name(job.config.checkpoint.name, metrics)
        checkpoint = job.checkpoint_record(path, copy.deepcopy(progress), metrics, callbacks)
        # These never change, so the writer needs no copy of them.
        frozen = {key: state[key] for name in job.frozen if (key := WEIGHTS + name) in state}
        state = {key: shard for key, shard in state.items() if key not in frozen}
        # The ranks divide the state first, so that replicas do not each copy all of it to the host.
        state = {key: state[key] for key in deal_out(state, self._ranks)}
        if job.config.checkpoint.background:
            state = {key: _on_host(shard) for key, shard in state.items()}
        self._unconfirmed = checkpoint.path
        self._run(partial(self._write, state, frozen, checkpoint))
        return checkpoint.path

    def confirm(self) -> None:
        """Deletes the checkpoints that are no longer needed.

        Call it once the newest one's weights have proved sound.
        """
        path, self._unconfirmed = self._unconfirmed, None
        if path and self._ranks.rank == 0 and self._job.config.checkpoint.keep >= 0:
            self._run(partial(self._prune, path))

    def wait(self, *, block: bool = True) -> None:
        """Waits for the background writes, and raises if one has failed.

        Without `block`, it checks only finished ones.
        """
        while self._pending and (block or self._pending[0].done()):
            self._pending.pop(0).result()

    def give_up(self, progress: Progress) -> Checkpoint | None:
        """Moves aside the checkpoints that hold the weights of a diverged run, and returns the newest that is left.

        The checkpoint that the run resumed from stays, since it may be sound under other settings. So do a run's only
        weights.
        """
        self.wait()
        if self._ranks.rank == 0:
            resumed = self._job.resumed
            start = resumed.progress.step if resumed and not resumed.metrics.get("skipped") else -1
            saved = self._still_saved()
            useless = [c for c in saved if c.progress.updates == progress.updates and c.progress.step > start]
            if len(useless) < len(saved) or progress.updates == 0:
                files.set_aside(self._folder, [checkpoint.path for checkpoint in useless])
                if self._uploader:
                    self._uploader.abandon(useless)
            self._saved = [checkpoint for checkpoint in saved if checkpoint not in useless]
        return self._ranks.from_first(lambda: self._saved[-1] if self._saved else None)

    def final_checkpoint(self) -> Checkpoint | None:
        """Returns the checkpoint to export: the best undamaged one if that is asked for, or else the newest."""
        self.wait()
        config = self._job.config.checkpoint
        found = self._ranks.from_first(self._still_saved)
        if not config.enabled or not found:
            return None
        if not config.export_best:
            return found[-1]
        for best in best_first(found, config.monitor, self._job.direction):
            if not (damage := damage_among(best, self._ranks)):
                return best
            if self._ranks.rank == 0:
                logger.warning(f"The checkpoint {best.path} is damaged: {damage}.")
        return found[-1]

    def export(self, checkpoint: Checkpoint | None, weights: Mapping[str, Shard], step: int) -> Path | None:
        """Writes model/ and any archives from a checkpoint, or else from `weights`, a tensor at a time.

        Returns the folder to which a user's files were moved, if any were in the way.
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
                    identity = self._job.write_model(whole, scratch / "model", checkpoint)
                    archive = exports.install(scratch / "model", self._folder, *steps, identity)
        if is_first:
            archives.after_export(self._job.config, self._folder / exports.EXPORT)
        return archive

    def _still_saved(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self._saved if checkpoint.path.exists()]

    def _opened_by_first(
        self, place: Callable[[], AbstractContextManager[str | Path]], stack: ExitStack
    ) -> Path:
        """Enters a context on rank 0 alone, and returns the path that it yields on every rank."""
        return Path(self._ranks.from_first(lambda: stack.enter_context(place())))

    def _run(self, work: Callable[[], None]) -> None:
        """Does the work in the background if the settings say so, and otherwise at once."""
        if self._job.config.checkpoint.background:
            self._pending.append(self._writer.submit(work))
        else:
            work()

    def _write(self, state: Mapping[str, Shard], frozen: Mapping[str, Shard], checkpoint: Checkpoint) -> None:
        """Writes this rank's tensors into a draft folder. Rank 0 then adds the record, and renames the folder."""
        ranks, is_first = self._ranks, self._ranks.rank == 0
        try:
            with ExitStack() as stack:
                if is_first and checkpoint.path.exists():
                    # This is not a checkpoint, or resuming from an earlier step would have moved it.
                    files.set_aside(self._folder, [checkpoint.path])
                draft = self._opened_by_first(partial(replacing, checkpoint.path), stack)
                save_shards(state, draft, ranks)
                own = {p.name: checkpoints.checksum(p) for p in draft.glob(f"__{ranks.rank}_*")}
                if self._job.frozen:
                    earlier = ranks.from_first(lambda: next(reversed(self._still_saved()), self._job.resumed))
                    own |= save_frozen(frozen, draft, earlier, ranks)
                shares = ranks.decide(own, lambda shares: [shares] + [[]] * (ranks.size - 1))
                if is_first:
                    self._job.save_beside_tensors(draft)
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
        ranks.gather(None)  # No rank reads the folder before rank 0 has renamed it.
        if is_first:
            self._saved.append(checkpoint)
            if self._uploader:
                self._uploader.add(checkpoint)
            archives.after_checkpoint(self._job.config, checkpoint.path)

    def _surplus(self, saved: list[Checkpoint]) -> list[Checkpoint]:
        """Returns those of some checkpoints, which are oldest first, that the settings do not keep."""
        config = self._job.config.checkpoint
        return surplus(saved, config.monitor, self._job.direction, config.keep) if config.keep >= 0 else []

    def _prune(self, newest: Path) -> None:
        """Deletes the checkpoints that are no longer to be kept, but only if `newest` was written completely."""
        self._saved = self._still_saved()
        if self._saved and self._saved[-1].path == newest:  # Otherwise its write failed.
            for old in self._surplus(self._saved):
                try:
                    files.remove(old.path)
                except OSError as error:
                    logger.warning(f"The old checkpoint {old.path} could not be deleted ({error.strerror}).")


def _on_host(shard: Shard) -> Shard:
    return shard._replace(tensor=shard.tensor.to("cpu", copy=True))
