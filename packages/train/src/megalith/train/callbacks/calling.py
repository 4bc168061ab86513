"""Calls a rank's callbacks, and makes the ranks agree on what they ask for."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import nn

from megalith.parallel import World
from megalith.train.callbacks.loggers import loggers
from megalith.train.callbacks.patience import EarlyStopping
from megalith.train.callbacks.profile import Profiler
from megalith.train.callbacks.terminal import Terminal
from megalith.train.errors import TrainError, first_line
from megalith.train.interfaces.callback import Callback, Row, Run
from megalith.train.preflight.job import Job


class Callbacks:
    """Holds a rank's callbacks and calls them. Every rank must call each method. Leaving its context closes them."""

    def __init__(self, job: Job, world: World, model: Callable[[], nn.Module]) -> None:
        config, self._world, self._theirs = job.config, world, list(job.plugins.callbacks)
        self._has_users = bool(self._theirs)
        self.are_passive = all(one.is_passive for one in self._theirs) and not config.log.profile_steps
        """Whether all of them can be shown a step after the next one has begun."""
        if config.duration.patience:
            measure = [config.checkpoint.monitor, *(job.validation_digest or "").split("+")]
            self._theirs.append(EarlyStopping(job.direction, measure))
        terminal = Terminal() if world.rank == 0 else None
        self.note: Callable[[str], None] = terminal.note if terminal else lambda _: None
        self._run = Run(config, world.rank, model, job.timeline.last_step, self.note, job.progress)
        is_profiled = config.log.profile_steps and world.rank in config.log.profile_ranks
        self._all = [*self._theirs, *([Profiler()] if is_profiled else ())]
        self._all += [*loggers(config), terminal] if terminal else []
        self._dropped: set[int] = set()
        self._closing = ExitStack()
        self._saved = job.resumed.callbacks if job.resumed else {}
        self.await_checkpoints = any(
            type(one).on_checkpoint is not Callback.on_checkpoint for one in self._theirs
        )

    def __enter__(self) -> Self:
        """Restores each callback's saved state and starts it. If one fails, those already started are closed."""
        with ExitStack() as stack:
            for key, callback in self._by_key().items():
                if key in self._saved:
                    callback.load_state(self._saved[key])
            for callback in self._all:
                stack.callback(self._close, callback)
                with self._guarding(callback):
                    callback.on_start(self._run)
            self.states()  # What no checkpoint can hold is found now.
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def call(self, hook: str, *arguments: Any) -> None:
        """Calls the method named `hook` on each callback, with the run and then `arguments`."""
        for callback in self._all:
            if id(callback) not in self._dropped:
                with self._guarding(callback):
                    getattr(callback, hook)(self._run, *arguments)

    def show(self, hook: str, row: Row) -> None:
        """Calls `hook` with a row of metrics, to which the callbacks may add numbers, but nothing else."""
        known = set(row)
        self.call(hook, row)
        for name in row.keys() - known:
            try:
                row[name] = row[name] if isinstance(row[name], int) else float(row[name])
            except (TypeError, ValueError, RuntimeError):
                raise TrainError(f"a callback logs {name}, which is no number but {row[name]!r}.") from None

    def wishes(self) -> tuple[bool, bool]:
        """Returns whether a callback on any rank has asked to stop, and whether one has asked to pause."""
        run = self._run
        if self._has_users and self._world.size > 1:  # Early stopping decides alike on every rank.
            asked = torch.tensor(
                [run.wants_stop, run.wants_pause], dtype=torch.int32, device=self._world.device
            )
            run.wants_stop, run.wants_pause = map(bool, self._world.everyone.sum(asked).tolist())
        return run.wants_stop, run.wants_pause

    def states(self) -> dict[str, Any]:
        """Returns each callback's state for a checkpoint, after a round trip through JSON, as a resume will read it."""
        states = {}
        for key, callback in self._by_key().items():
            if id(callback) not in self._dropped and (state := callback.state()) is not None:
                try:
                    states[key] = json.loads(json.dumps(state))
                except (TypeError, ValueError) as error:
                    raise TrainError(
                        f"the state of {callback.name} must be what JSON can hold: {error}."
                    ) from None
        return states

    def _by_key(self) -> Mapping[str, Callback]:
        """Returns the callbacks by the keys of their saved states: a name, and a number among those of that name."""
        seen: Counter[str] = Counter()
        keyed = {}
        for callback in self._theirs:
            keyed[f"{callback.name} {seen[callback.name]}"] = callback
            seen[callback.name] += 1
        return keyed

    def _close(self, callback: Callback) -> None:
        with self._guarding(callback):
            callback.close()

    @contextmanager
    def _guarding(self, callback: Callback) -> Iterator[None]:
        """Turns an optional callback's error into a warning, and drops that callback. Other errors pass."""
        try:
            yield
        except Exception as error:
            if not callback.is_optional:
                raise
            if id(callback) not in self._dropped:
                self._dropped.add(id(callback))
                self.note(
                    f"Warning: {callback.name} failed ({first_line(error)}). The run goes on without it; "
                    "metrics.jsonl has every row."
                )
