"""Validation and test passes: losses for every task, and decoded, scored predictions where it has them."""

import math
from collections import defaultdict
from contextlib import closing
from statistics import fmean

import numpy as np

from megalith.eval import write_predictions
from megalith.models import generate
from megalith.parallel import Axis, World
from megalith.train.engine import Engine
from megalith.train.errors import TrainError
from megalith.train.job import Job
from megalith.train.loader import load_batches
from megalith.train.tasks.base import LOSS_PREFIX, EvalSet, Part, Scoring

FP16_OVERFLOW = (
    "the model's activations overflow in fp16, as Google's T5 checkpoints often do, and no loss scale can help; "
    "change `precision.dtype` to bf16, or to 32 bits."
)


class Evaluator:
    """Every rank must call each method, and gets the same values."""

    def __init__(self, job: Job, engine: Engine, world: World) -> None:
        self._job, self._engine, self._world = job, engine, world

    def try_out(self, batches: int) -> None:
        """Runs the start of each validation set, so that what would fail later fails now."""
        for eval_set in self._job.eval_sets["validation"] if batches else ():
            self._losses(eval_set, eval_set.indices[: batches * eval_set.global_size], is_trial=True)

    def evaluate(self, part: Part) -> dict[str, float]:
        """With several sets, a plain name is the unweighted mean, and `<name>_<set>` is each set's own."""
        values: dict[str, list[float]] = defaultdict(list)
        by_set: dict[str, float] = {}
        for eval_set in self._job.eval_sets[part]:
            losses = self._losses(eval_set, eval_set.indices)
            losses.pop("balance_loss", None)  # It regularises training, and is no measure of the model.
            total = sum(losses.values())
            for name, value in {"loss": total, **losses}.items():
                values[f"{LOSS_PREFIX[part]}_{name}"].append(value)
            if eval_set.scoring:
                for name, value in {"loss": total, **self._scores(eval_set, eval_set.scoring)}.items():
                    if f"{part}_{name}" != "test_loss":
                        values[f"{part}_{name}"].append(value)
                    by_set[f"{part}_{name}_{eval_set.name}"] = value
        means = {name: fmean(entries) for name, entries in values.items()}
        if means and self._job.config.log.perplexity:
            prefix = LOSS_PREFIX[part]
            means[f"{prefix}_perplexity"] = math.exp(min(20, means[f"{prefix}_token_loss"]))
        return means | by_set

    def _losses(self, eval_set: EvalSet, indices: np.ndarray, *, is_trial: bool = False) -> dict[str, float]:
        config = self._job.config
        batches = np.split(indices, range(eval_set.global_size, len(indices), eval_set.global_size))
        with closing(
            load_batches(eval_set.source, batches, eval_set.micro_size, config.model, self._world)
        ) as loaded:
            losses = self._engine.losses(loaded)
        if is_trial and config.precision.dtype == "fp16" and not math.isfinite(sum(losses.values())):
            raise TrainError(FP16_OVERFLOW)
        return losses

    def _scores(self, eval_set: EvalSet, scoring: Scoring) -> dict[str, float]:
        rows = eval_set.indices.tolist()
        inputs, labels = ([texts[row] for row in rows] for texts in (scoring.inputs, scoring.labels))
        predictions = self._decode(inputs, scoring, eval_set.micro_size)
        scores = {}
        if self._world.rank == 0:
            if scoring.predictions_file:
                write_predictions(scoring.predictions_file, inputs, predictions, labels)
            scorer = scoring.scorer
            found = scorer.score(predictions, labels)
            scores = {key: found[key] for key in (*scorer.keys, "unknown_predictions") if key in found}
            scores[scorer.name] = found[scorer.keys[-1]]  # So that validation_<metric name> always exists.
        return self._world.everyone.gather(scores)[0]

    def _decode(self, inputs: list[str], scoring: Scoring, batch_size: int) -> list[str]:
        """Replicas take turns at batches of similar length; the result is in input order."""
        tokenizer = self._job.task.tokenizer
        # Fully sharded replicas gather each block together, so they cannot decode at their own pace.
        replicas = Axis() if self._job.config.parallel.sharding == "full" else self._world.data
        assert tokenizer is not None
        encoded = tokenizer.encode_batch(inputs, allow_special=scoring.prompts.allow_special)
        prompts = [scoring.prompts.build(ids) or [tokenizer.eos_id or 0] for ids in encoded]
        by_length = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        decoded: dict[int, str] = {}
        with self._engine.model.decoding() as model:
            for start in range(replicas.rank * batch_size, len(prompts), replicas.size * batch_size):
                rows = by_length[start : start + batch_size]
                batch, longest = [prompts[row] for row in rows], scoring.prompts.max_new_tokens
                outputs = generate(model, batch, eos_id=tokenizer.eos_id, max_new_tokens=longest)
                decoded.update(zip(rows, (tokenizer.decode(ids).strip() for ids in outputs), strict=True))
        everyone = {row: text for share in replicas.gather(decoded) for row, text in share.items()}
        return [everyone[row] for row in range(len(prompts))]
