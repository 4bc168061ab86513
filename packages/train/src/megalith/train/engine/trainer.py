"""The training loop: it logs each step, validates, saves, and exports the model at the end."""

import math
import time
from contextlib import closing
from typing import Any, NoReturn

from megalith.parallel import World, load_shards
from megalith.train.callbacks.calling import Callbacks
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.store import Store
from megalith.train.devices import peak_flops
from megalith.train.engine.engine import Engine, StepResult
from megalith.train.engine.evaluation import FP16_OVERFLOW, Evaluator
from megalith.train.engine.signals import StopRequest
from megalith.train.engine.stepping import Stepper, TakenStep, divides
from megalith.train.errors import TrainError
from megalith.train.interfaces.callback import Row
from megalith.train.preflight.job import Job

_MOST_SKIPS_IN_A_ROW = 50
_MOST_SKIPS_AT_THE_END = 10


class Trainer:
    """Runs a job from its start or its checkpoint to its end or a pause. Every rank has one."""

    def __init__(self, job: Job, world: World, engine: Engine, store: Store, callbacks: Callbacks) -> None:
        self._job, self._world, self._engine, self._callbacks = job, world, engine, callbacks
        self._config, self._progress = job.config, job.progress
        self._evaluator, self._store = Evaluator(job, engine, world), store
        self._latest: Row = dict(job.resumed.metrics) if job.resumed else {}
        if job.resumed and not job.metrics["validation"] and job.timeline.last_step > job.progress.step:
            # No later validation will replace these scores, which are not those of the final model.
            self._latest = {name: value for name, value in self._latest.items() if not name.startswith("val")}
        self._latest |= dict.fromkeys(job.task.unscored)
        self._saved_updates = job.resumed.progress.updates if job.resumed else None
        self._started = time.monotonic()
        self._peak_flops = (
            None if job.config.precision.dtype == "fp32" else peak_flops(world.device, world.size)
        )

    def run(self) -> Row:
        """Returns the values of the exported step or, after a pause, the last that were logged."""
        job, progress, callbacks = self._job, self._progress, self._callbacks
        if not job.resumed:
            self._start()
        else:
            self._end_short_epoch()
        stepper, request = Stepper(job, self._world, self._engine, callbacks), StopRequest()
        steps = stepper.steps(lambda: request.signal is not None or self._is_out_of_time())
        with closing(steps), request:
            for taken in steps:
                self._advance(taken.result, taken.step.samples, taken.step.next_position)
                row = self._row(taken)
                self._log_step(row, taken.result)
                with stepper.untimed():
                    pauses = self._after_step(row, taken.result, taken.step.validates)
                if pauses:
                    self._store.wait()
                    callbacks.note(f"Paused after step {progress.step}. {self._how_to_resume()}")
                    return self._latest | ({"signal": request.signal} if request.signal else {})
                if progress.is_stopped:
                    callbacks.note(f"A callback has ended the run after step {progress.step}.")
                    break
            exported = self._export()  # While a signal still cannot cut it short.
        self._report(exported)
        self._log_evaluation(self._evaluator.evaluate("test"))
        callbacks.call("on_end", dict(self._latest))
        return self._latest

    def _start(self) -> None:
        """Tries the validation out before a new run's first step, and runs all of it if the settings ask."""
        config = self._config
        self._evaluator.try_out(config.validation.sanity_batches)
        metrics = (
            self._log_evaluation(self._evaluator.evaluate("validation")) if config.validation.at_start else {}
        )
        if metrics and config.checkpoint.enabled and config.checkpoint.keep and self._saves_on_validation():
            # Training may never do better.
            self._save({"step": 0, "consumed_samples": 0, "consumed_tokens": 0, **metrics})

    def _end_short_epoch(self) -> None:
        """Ends the epoch if a resume at a larger batch size has left it too few rows for a batch."""
        progress, timeline, validation = self._progress, self._job.timeline, self._config.validation
        batch = next(self._job.batches_ahead(), None)
        if batch is None or timeline.epochs is None or validation.every:
            return
        (indices, after), before, length = batch, progress.data_position, timeline.epochs.length
        progress.data_position = max(before, (after - len(indices)) // length * length)
        assert self._job.resumed is not None
        is_scored = self._job.metrics["validation"].keys() <= self._job.resumed.metrics.keys()
        if timeline.validates(validation, progress.step, before, progress.data_position) and not is_scored:
            self._log_evaluation(self._evaluator.evaluate("validation"))

    def _advance(self, result: StepResult, samples: int, next_position: int) -> None:
        """Adds a step to the run's progress. A skipped step uses up its samples, but does not move the schedule."""
        progress = self._progress
        progress.step += 1
        progress.consumed_samples += samples
        each = self._job.data.tokens_per_sample
        progress.consumed_tokens += samples * each if each else round(self._job.task.tokens(result.work)[1])
        progress.data_position = next_position
        if not result.skipped:
            progress.updates += 1
            progress.updated_samples += samples
        progress.skips_in_a_row = progress.skips_in_a_row + 1 if result.skipped else 0

    def _row(self, taken: TakenStep) -> Row:
        """Returns what is logged of a step, once it is part of the progress."""
        job, progress = self._job, self._progress
        (samples, _, lr, _, waited), result, loss_scale, seconds = taken
        padded, real = job.task.tokens(result.work)
        row: dict[str, Any] = {
            "step": progress.step,
            "loss": result.loss,
            "lr": lr,
            "grad_norm": result.grad_norm,
            "consumed_samples": progress.consumed_samples,
            "consumed_tokens": progress.consumed_tokens,
            "tokens_per_second": padded / seconds,
            "real_tokens_per_second": real / seconds,
            "parameters_on_rank": self._engine.parameters_on_rank,
            "skipped": result.skipped,
            **result.losses,
            **job.task.logged(result.statistics, samples),
        }
        if self._peak_flops and (flops := job.spec.flops(result.work)):
            row["mfu"] = flops / seconds / self._peak_flops
        if job.timeline.epochs:
            row["epoch"] = (progress.data_position - samples) // job.timeline.epochs.length
        if progress.loss_scale:
            row["loss_scale"] = loss_scale
        if job.config.log.batch_size or job.timeline.sizes.varies:
            row["batch_size"] = samples
        if job.config.log.timers:
            row |= {"step_seconds": seconds, "data_wait_seconds": waited}
        return row

    def _log_step(self, row: Row, result: StepResult) -> None:
        """Shows a step to the callbacks, and writes its row if one is due."""
        self._callbacks.show("on_step", row)
        self._hear_callbacks()
        self._latest |= row
        step = self._progress.step
        if step == 1 or self._is_last() or result.skipped or step % self._config.log.every == 0:
            self._callbacks.call("on_row", dict(row))

    def _hear_callbacks(self) -> bool:
        """Notes a wish to stop, and returns any to pause."""
        stops, pauses = self._callbacks.wishes()
        self._progress.is_stopped = stops and self._progress.step < self._job.timeline.last_step
        return pauses

    def _is_last(self) -> bool:
        return self._progress.is_stopped or self._progress.step == self._job.timeline.last_step

    def _after_step(self, row: Row, result: StepResult, validates: bool) -> bool:
        """Validates and saves, as each is due. Returns whether to pause."""
        config, progress, step = self._config, self._progress, self._progress.step
        if not result.skipped:
            self._store.confirm()
        self._stop_if_hopeless(result, self._is_last())

        metrics = (
            self._log_evaluation(self._evaluator.evaluate("validation"))
            if validates or self._is_last()
            else {}
        )
        is_asked = self._hear_callbacks()
        is_last = self._is_last()
        if (
            is_last
            and not config.checkpoint.export_best
            and not math.isfinite(metrics.get("val_loss", result.loss))
        ):
            self._give_up("the last weights give a loss that is not finite")
        pause = not is_last and (
            is_asked or result.someone_stops or divides(config.duration.pause_every, step)
        )
        save_due = divides(config.checkpoint.every, step) or (validates and self._saves_on_validation())
        is_stuck = progress.skips_in_a_row > 1 and progress.updates == self._saved_updates
        if config.checkpoint.enabled and ((save_due and not is_stuck) or is_last or pause):
            self._save(row | metrics)
        if (is_last or pause) and not result.skipped:
            self._store.confirm()  # No later step will.
        self._store.wait(block=False)
        return pause

    def _saves_on_validation(self) -> bool:
        return self._config.checkpoint.on_validation or bool(self._config.checkpoint.export_best)

    def _save(self, metrics: Row) -> None:
        """Starts writing a checkpoint. If a callback wants finished checkpoints, it waits and then tells them."""
        path = self._store.save(self._engine.state(), self._progress, metrics, self._callbacks.states())
        self._saved_updates = self._progress.updates
        if self._callbacks.await_checkpoints:
            self._store.wait()
            self._callbacks.call("on_checkpoint", path)

    def _is_out_of_time(self) -> bool:
        minutes = self._config.duration.pause_after_minutes
        return minutes is not None and time.monotonic() - self._started > 60 * minutes

    def _how_to_resume(self) -> str:
        """Returns the sentence that tells the user how to go on after a pause."""
        checkpoint = self._config.checkpoint
        if not checkpoint.enabled:
            return "Checkpoints are off, so nothing was saved."
        if checkpoint.resume == "never" and checkpoint.resume_from is None:
            return "To resume, add megalith.checkpoint.resume=auto to the same command."
        return "The same command resumes."

    def _stop_if_hopeless(self, result: StepResult, is_last: bool) -> None:
        """Raises if so many steps have been skipped that training will not recover."""
        progress, precision = self._progress, self._config.precision
        skips, is_untrained = progress.skips_in_a_row, progress.updates == 0
        is_stuck = skips >= (_MOST_SKIPS_AT_THE_END if is_last else _MOST_SKIPS_IN_A_ROW)
        if precision.dtype == "fp16" and not math.isfinite(result.loss) and is_untrained:
            self._store.give_up(progress)
            raise TrainError(FP16_OVERFLOW)
        if is_last and is_untrained:
            self._give_up("every step was skipped, as its gradients were not finite, so nothing was trained")
        if is_stuck:
            self._give_up(f"the gradients were not finite in {skips} steps in a row")

    def _give_up(self, problem: str) -> NoReturn:
        """Raises an error that names the problem, the newest sound checkpoint and what to change."""
        sound, precision = self._store.give_up(self._progress), self._config.precision
        fixes = ["a lower `optimizer.lr`", "a longer `schedule.warmup`"] if self._progress.updates else []
        if precision.dtype == "fp16":
            fixes.append(
                f"a lower loss scale (`precision.{'fixed' if precision.fixed_scale else 'min'}_scale`)"
            )
        smaller = "a smaller `model.init_std`" if self._config.model else "smaller initial weights or inputs"
        fixes.append(smaller if precision.dtype == "fp32" else "a wider `precision.dtype`")
        mirror = " and `checkpoint.mirror`" if self._job.config.checkpoint.mirror else ""
        how = f"Start again, in another `run_dir`{mirror},"
        if sound and sound.progress.step:
            how = f"The newest checkpoint that may be sound is {sound.path}. Resume"
        raise TrainError(f"{problem}. No model is exported. {how} with {' or '.join(fixes)}.")

    def _export(self) -> Checkpoint | None:
        """Leaves the exported weights in the engine. Returns their checkpoint, if checkpoints are on."""
        if self._progress.updates == 0:
            self._give_up("every step was skipped, so nothing was trained")
        if skipped := self._progress.step - self._progress.updates:
            self._callbacks.note(f"Steps skipped for gradients that were not finite: {skipped:,}.")
        final = self._store.final_checkpoint()
        if final and final.progress.step != self._progress.step:
            load_shards(self._engine.weights(), final.path)
            self._callbacks.note(f"Using the best checkpoint, of step {final.progress.step}.")
        if archive := self._store.export(final, self._engine.weights(), self._progress.step):
            self._callbacks.note(
                f"Files of model/ that may be yours, and that the new model replaces, are now in {archive}."
            )
        return final

    def _report(self, exported: Checkpoint | None) -> None:
        """Makes the run's result describe the exported model, which may be that of an earlier step."""
        step = self._progress.step
        is_earlier = exported is not None and exported.progress.step != step
        if exported and is_earlier:
            self._latest = exported.metrics | {"last_step": step}
        if is_earlier or self._job.metrics["validation"].keys() - self._latest.keys():
            # That step may have had no validation, or other data. This also renews the prediction files.
            self._latest |= self._evaluator.evaluate("validation")

    def _log_evaluation(self, metrics: dict[str, float]) -> Row:
        """Shows an evaluation's metrics to the callbacks, logs them, and returns them with any additions."""
        if metrics:
            self._callbacks.show("on_evaluation", metrics)
            self._latest |= metrics
            self._callbacks.call("on_row", {"step": self._progress.step, **metrics})
        return metrics
