"""Which of a run's checkpoints are best, and which can go."""

from collections.abc import Iterator

from megalith.train.checkpoint.checkpoints import Checkpoint


def best_first(checkpoints: list[Checkpoint], monitor: str, mode: str) -> list[Checkpoint]:
    """By the monitored value, and then by recency. Those that lack it, or had it on other data, come last."""
    present = next(filter(None, (checkpoint.validation for checkpoint in reversed(checkpoints))), None)

    def merit(checkpoint: Checkpoint) -> tuple[bool, float, int]:
        is_comparable = checkpoint.validation in (None, present) or not monitor.startswith("val")
        value = checkpoint.metrics.get(monitor) if is_comparable else None
        signed = (value or 0) * (1 if mode == "max" else -1)
        return value is not None, signed, checkpoint.progress.step

    return sorted(checkpoints, key=merit, reverse=True)


def surplus(checkpoints: list[Checkpoint], monitor: str, mode: str, keep: int) -> list[Checkpoint]:
    """Those that are neither the newest, nor among the best, nor the best on earlier validation data.

    `checkpoints` is oldest first.
    """
    ours = [checkpoint for checkpoint in checkpoints if checkpoint.is_as_saved()]
    ranked = best_first(ours, monitor, mode)
    staying = [
        checkpoints[-1],
        *(_former_bests(ours, checkpoints[-1].validation, monitor, mode) if keep else ()),
    ]
    return [old for old in ranked[keep:] if not any(old is one for one in staying)]


def _former_bests(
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
                yield checkpoint  # Which way its own monitor goes is not recorded, so it may be the best.
        yield from best_first(rivals, monitor, mode)[:1]
