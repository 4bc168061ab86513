"""Trains a sweep's members one after another, so that they share one start-up."""

import gc
import hashlib
import json
import logging
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megalith.train.api import train
from megalith.train.checkpoint.exports import export_step
from megalith.train.checkpoint.files import json_safe
from megalith.train.checkpoint.outputs import check_writable
from megalith.train.checkpoint.run_folder import METRICS, SWEEP_RECORD, FolderInUseError
from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.dialects.settings import Arguments, Settings
from megalith.train.errors import TrainError, is_user_error
from megalith.train.migrations.sweeps import matches_unupgraded_digest
from megalith.train.tools.sweeps.combinations import Member, combinations
from megalith.train.tools.sweeps.members import load_members, stored_settings
from megalith.train.tools.sweeps.record import Outcome, Sweep, read_outcomes, write_outcome

logger = logging.getLogger("megalith.train")

# A member that has finished or diverged is not trained again for a change in one of these.
_LEFT_OUT_OF_DIGEST = ("checkpoint.resume", "duration.pause_every", "duration.pause_after_minutes")


def sweep(settings: Arguments, *, owns_process: bool = False) -> Sweep:
    """Runs what `megalith train --multirun` would: each combination of the values in overrides like `seed=1,2`.

    Each has a folder inside `run_dir`, and is resumed from it. One that fails does not end the others.
    """
    words = [str(word) for word in ([settings] if isinstance(settings, str | Path) else settings)]
    members, began = combinations(words), time.monotonic()
    folder, loaded = load_members(members)
    first = next(iter(loaded.values())).config
    _refuse_launcher(first)
    try:
        check_writable(folder / SWEEP_RECORD, "the sweep's record in `run_dir`")
    except TrainError as error:
        raise error.spelled(next(iter(loaded.values())).spellings) from None
    result = Sweep(folder, {member.name: Outcome(member.choices) for member in members})
    for number, member in enumerate(members, 1):
        own = _within_time(loaded[member.name], began)
        if own is None:
            break
        logger.info(f"Run {number} of {len(members)}: {' '.join(map('='.join, member.choices.items()))}")
        earlier = read_outcomes(folder).get(member.name)
        outcome, result.signal = _run_member(member, own, earlier, owns_process)
        result.outcomes[member.name] = outcome
        # Settings that never get to train leave nothing behind, and what the member had reached stays on record.
        if outcome.problem and not outcome.results and earlier and earlier.results:
            logger.warning(
                f"{member.name} keeps its earlier result in {folder / SWEEP_RECORD}, but is not ranked."
            )
        elif folder.exists():
            write_outcome(folder, member.name, outcome)
        if result.signal:
            break
    problems = [one.problem for one in result.outcomes.values() if one.problem]
    if len(problems) == len(members) and not any(one.results for one in result.outcomes.values()):
        raise TrainError(*problems)
    return _ranked(result, loaded)


def _refuse_launcher(config: RunConfig) -> None:
    """Raises if the sweep was started by a launcher, or asks for several nodes."""
    from megalith.parallel import launcher_ranks, this_node

    if config.hardware.nodes > 1 or launcher_ranks() or this_node():
        raise TrainError(
            "--multirun starts its own ranks, on one machine. Run it without a launcher, with `hardware.devices`; "
            "or submit a job for each value."
        )


def _within_time(settings: Settings, began: float) -> Settings | None:
    """Returns the settings with what is left of the sweep's `duration.pause_after_minutes`, or None if nothing is."""
    duration = settings.config.duration
    if duration.pause_after_minutes is None:
        return settings
    if (left := duration.pause_after_minutes - (time.monotonic() - began) / 60) <= 0:
        return None
    shortened = duration.model_copy(update={"pause_after_minutes": left})
    return replace(settings, config=settings.config.model_copy(update={"duration": shortened}))


def _run_member(
    member: Member, settings: Settings, earlier: Outcome | None, owns_process: bool
) -> tuple[Outcome, int | None]:
    """Trains or resumes one member. Returns its outcome, and the number of any signal that stopped it."""
    config, folder = settings.config, Path(settings.config.run_dir)
    # Any other member resumes, which notices changed data too.
    final = ("diverged",) if config.checkpoint.enabled else ("diverged", "finished")
    goes_on = folder.exists() and config.checkpoint.resume != "never"
    if goes_on and earlier and earlier.status in final and _has_same_settings(earlier, config):
        logger.info(f"It has {earlier.status} before. To run it again, delete {folder}.")
        return earlier, None
    outcome, before = Outcome(member.choices, settings_digest=_digest(config)), _last_change(folder)
    try:
        latest = train(settings, owns_process=owns_process)
    except FolderInUseError:
        raise  # Another sweep is training this member, and will record its outcome.
    except (ValueError, RuntimeError, ArithmeticError) as error:
        details = error if is_user_error(error) else "".join(traceback.format_exception(error))
        logger.warning(f"{member.name} has stopped: {details}")
        rows = _rows(folder) if _last_change(folder) != before else ()
        latest, outcome.problem = {name: value for row in rows for name, value in row.items()}, str(error)
        has_diverged = latest.get("skipped") or None in (latest.get("loss", 0), latest.get("val_loss", 0))
        outcome.status = "diverged" if has_diverged else "failed"
    else:
        outcome.status = "finished" if export_step(folder) >= latest["step"] else "paused"
    finally:
        _free_devices()
    outcome.results = json_safe(
        {k: v for k, v in latest.items() if k in ("step", "loss") or k.startswith(("val", "test"))}
    )
    return outcome, latest.get("signal")


def _digest(config: RunConfig) -> str:
    """Returns a digest of the fields that are not at their defaults, so that adding a new field does not change it."""
    values = flatten(config.model_dump(mode="json", exclude_defaults=True))
    covered = {field: value for field, value in values.items() if field not in _LEFT_OUT_OF_DIGEST}
    return hashlib.blake2b(json.dumps(covered, sort_keys=True).encode(), digest_size=16).hexdigest()


def _has_same_settings(earlier: Outcome, config: RunConfig) -> bool:
    """Returns whether a member's recorded outcome came from these same settings."""
    if earlier.settings_digest == _digest(config):
        return True
    return matches_unupgraded_digest(earlier.settings_digest, config, stored_settings(Path(config.run_dir)))


def _last_change(folder: Path) -> int | None:
    """Returns the time at which the member's metrics were last written, if it has any."""
    with suppress(OSError):
        return (folder / METRICS).stat().st_mtime_ns
    return None


def _rows(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / METRICS).open("rb") as lines:
        yield from (json.loads(line) for line in lines if line.endswith(b"}\n"))


def _free_devices() -> None:
    """Frees the memory and the compiled graphs of the member that has just ended."""
    import torch

    gc.collect()
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # Otherwise all the members' graphs would count toward one limit on recompiling.
    torch.cuda.empty_cache()


def _ranked(result: Sweep, loaded: Mapping[str, Settings]) -> Sweep:
    """Returns the sweep with the metric that ranks it: the one that ranks checkpoints, or else a loss."""
    scored = [name for name, outcome in result.outcomes.items() if outcome.status == "finished"]
    if not scored:
        return result
    config, logged = loaded[scored[0]].config, result.outcomes[scored[0]].results
    monitor = next(
        name for name in (config.checkpoint.monitor, "val_loss", "loss") if name in logged and name != "step"
    )
    higher_is_better = "loss" not in monitor and _is_maximised(config)
    return replace(result, monitor=monitor, higher_is_better=higher_is_better)


def _is_maximised(config: RunConfig) -> bool:
    """Returns whether a higher monitored score is better, which only the opened task knows."""
    from megalith.train.interfaces.importing import importable
    from megalith.train.interfaces.randomness import keeping_random_state
    from megalith.train.preflight.plugins import Given
    from megalith.train.preflight.review import review_run

    logger.disabled = True  # Its warnings have been given.
    try:
        with keeping_random_state(), importable(config):
            return review_run(config, None, (), Given()).direction == "max"
    finally:
        logger.disabled = False
