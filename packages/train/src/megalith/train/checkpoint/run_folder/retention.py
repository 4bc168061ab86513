"""Ranks a run's checkpoints, and chooses those to delete."""

from collections.abc import Iterator

from megalith.train.checkpoint.checkpoints import Checkpoint


def best_first(checkpoints: list[Checkpoint], monitor: str, mode: str) -> list[Checkpoint]:
    """Sorts checkpoints by the monitored value, and then newest first.

    Those that lack the value, or that were validated on other data than the newest, come last.
    """
    present = next(filter(None, (checkpoint.validation for checkpoint in reversed(checkpoints))), None)

    def merit(checkpoint: Checkpoint) -> tuple[bool, float, int]:
        """Returns the sort key: whether it has a comparable value, that value with higher better, and its step."""
        is_comparable = checkpoint.validation in (None, present) or not monitor.startswith("val")
        value = checkpoint.metrics.get(monitor) if is_comparable else None
        signed = (value or 0) * (1 if mode == "max" else -1)
        return value is not None, signed, checkpoint.progress.step

    return sorted(checkpoints, key=merit, reverse=True)


def surplus(checkpoints: list[Checkpoint], monitor: str, mode: str, keep: int) -> list[Checkpoint]:
    """Returns the checkpoints to delete from a list that is oldest first.

    The newest stays, as do the `keep` best, the best on each earlier validation set, and any that a user has changed.
    """
    ours = [checkpoint for checkpoint in checkpoints if checkpoint.is_as_saved()]
    ranked = best_first(ours, monitor, mode)
    staying = [
        checkpoints[-1],
        *(_best_on_earlier_data(ours, checkpoints[-1].validation, monitor, mode) if keep else ()),
    ]
    return [old for old in ranked[keep:] if not any(old is one for one in staying)]


def _best_on_earlier_data(
    checkpoints: list[Checkpoint], present: str | None, monitor: str, mode: str
) -> Iterator[Checkpoint]:
    """Yields the best on each validation set but the present one, since no later score shows it to be worse."""
    for validation in {checkpoint.validation for checkpoint in checkpoints} - {present}:
        rivals = []
        for checkpoint in checkpoints:
            own = checkpoint.config["checkpoint"]["monitor"]
            if (
                checkpoint.validation != validation
                or not own.startswith("val")
                or own not in checkpoint.metrics
            ):
                continue
            if own == monitor:
                rivals.append(checkpoint)
            else:
                yield checkpoint  # The direction of its own monitor is not recorded, so it may be the best.
        yield from best_first(rivals, monitor, mode)[:1]
