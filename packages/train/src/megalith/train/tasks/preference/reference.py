"""The reference model's log-probabilities: computed once before training, cached, and kept in each checkpoint."""

import hashlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from megalith.indexed_data import user_cache
from megalith.train._common.atomic import replacing
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError, is_user_error
from megalith.train.interfaces.data import digest_of
from megalith.train.interfaces.evaluation import Evaluation
from megalith.train.interfaces.task import RunStart
from megalith.train.tasks.preference.objective import PreferenceObjective
from megalith.train.tasks.shared.preferences.objective import ComparisonSamples
from megalith.train.tasks.shared.preferences.pairs import ComparisonSet
from megalith.train.tasks.shared.preferences.scoring import joined
from megalith.train.tasks.shared.streaming import code_digest

REFERENCE_KEY = "reference"
"""The key of `Task.identity` under which a model keeps its `ReferenceModel`."""

# The name has the format's version. It holds [pairs, 2] under each file's digest, with NaN for pairs not yet needed.
_FILE = "reference-1.safetensors"
_BATCHES_AT_ONCE = 16
_SECONDS_BETWEEN_NOTES = 60


@dataclass(frozen=True)
class ReferenceModel:
    """Names the model that a run started from."""

    location: str | None
    """None stands for the random weights of `seed`."""
    hparams: str | None
    seed: int
    digest: str | None = None
    """Of its weights, once they have been read."""

    @classmethod
    def of(cls, config: RunConfig) -> "ReferenceModel":
        """Returns the model that a new run starts from, by a name that holds in any working directory."""
        location = config.init_from and Pretrained(config.init_from, config.init_hparams).location
        return cls(_absolute(location), _absolute(config.init_hparams), config.seed)

    @classmethod
    def recorded(cls, identity: Mapping[str, str | None]) -> "ReferenceModel | None":
        """Returns the one that a `Task.identity` has, if it has any."""
        stored = identity.get(REFERENCE_KEY)
        return cls(**json.loads(stored)) if stored else None

    def as_json(self) -> str:
        """Returns what `recorded` reads."""
        return json.dumps(asdict(self))


def weights_digest(model: Pretrained) -> str:
    """Returns a digest of all of a model's weights, which it reads one at a time."""
    digest, weights = hashlib.sha256(), model.weights()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].float().contiguous().numpy().data)
    return digest.hexdigest()[:32]


class Reference:
    """Holds two numbers for each pair, so that no second model is needed while training."""

    def __init__(self, config: RunConfig, resumed: Checkpoint | None) -> None:
        self._config, self._is_complete = config, False
        self.model = (resumed and ReferenceModel.recorded(resumed.identity)) or ReferenceModel.of(config)
        self._known = load_file(resumed.path / _FILE) if resumed and _FILE in resumed.checksums else {}

    def __call__(self, pairs: ComparisonSet, numbers: np.ndarray) -> np.ndarray:
        """Returns [pairs, 2], the log-probabilities of these pairs' answers.

        Before `complete`, the start-up check gets 0 for those that are unknown. After it, they would be NaN.
        """
        values = self._of(pairs)[numbers]
        return values if self._is_complete else np.nan_to_num(values)

    def save(self, folder: Path) -> None:
        """Writes all that is known into a checkpoint's folder."""
        (folder / _FILE).write_bytes(save(self._known))

    def complete(
        self,
        needed: Sequence[tuple[ComparisonSamples, np.ndarray]],
        objective: PreferenceObjective,
        start: RunStart,
    ) -> None:
        """Finds the values of the needed samples that lack them, in the cache or with the run's initial weights.

        Every rank must call this.
        """
        self._is_complete = True
        lacking = [
            (samples, indices[np.isnan(self._all_of(samples)[indices, 0])]) for samples, indices in needed
        ]
        lacking = [(samples, indices) for samples, indices in lacking if len(indices)]
        if not lacking:
            return
        runner = start.runner
        self.model = runner.once(partial(self._checked_model, _names(lacking[0][0])))
        files = [self._cache_file(samples, indices, start.setup) for samples, indices in lacking]
        cached = [
            runner.once(partial(_read_cache, file, len(indices)))
            for file, (_, indices) in zip(files, lacking, strict=True)
        ]
        with start.initial_weights() if any(values is None for values in cached) else nullcontext():
            for (samples, indices), file, values in zip(lacking, files, cached, strict=True):
                if values is None:
                    values = self._compute(samples, indices, objective, start)
                    runner.once(partial(_write_cache, file, values))
                # A training file may serve for validation too, whose batches round otherwise.
                is_new = np.isnan(self._all_of(samples)[indices, 0])
                self._store(samples, indices[is_new], values[is_new])

    def _all_of(self, samples: ComparisonSamples) -> np.ndarray:
        return np.concatenate([self._of(pairs) for pairs in samples.sets])

    def _store(self, samples: ComparisonSamples, indices: np.ndarray, values: np.ndarray) -> None:
        """Records the [pairs, 2] log-probabilities of these samples, each under the set that it comes from."""
        owners, numbers = samples.locate(indices)
        for owner, pairs in enumerate(samples.sets):
            self._of(pairs)[numbers[owners == owner]] = values[owners == owner]

    def _of(self, pairs: ComparisonSet) -> np.ndarray:
        """Returns a set's [pairs, 2] log-probabilities, which are NaN where they are not yet known."""
        if pairs.digest not in self._known:
            self._known[pairs.digest] = np.full((len(pairs), 2), np.nan, np.float32)
        return self._known[pairs.digest]

    def _checked_model(self, files: str) -> ReferenceModel:
        """Returns the reference with its digest. Raises if a resumed run's `init_from` is gone or has changed."""
        config = self._config
        problem = "has other weights now" if config.init_from else f"came from `seed`={self.model.seed}"
        try:
            source = config.init_from and Pretrained(config.init_from, config.init_hparams)
            digest = weights_digest(source) if source else f"seed {config.seed}"
        except Exception as error:
            if not (self.model.digest and is_user_error(error)):
                raise
            digest, problem = "", "cannot be read any more"
        if self.model.digest not in (None, digest):
            raise TrainError(
                f"{files} has pairs that the checkpoint holds no reference for, and the model that the run "
                f"started from, {config.init_from or 'a random one'}, {problem}. Restore it, or resume with the "
                "files and the length that the run had."
            )
        return replace(self.model, digest=digest)

    def _cache_file(self, samples: ComparisonSamples, indices: np.ndarray, setup: object) -> Path:
        """Returns the entry for these pairs. Its key has all that changes even their rounding, so it changes no run."""
        config, tokens = self._config, [pairs.digest for pairs in samples.sets]
        what = self.model.digest, config.model, tokens, hashlib.sha256(indices.tobytes()).hexdigest()
        device = torch.cuda.get_device_name() if torch.cuda.is_initialized() else "cpu"
        where = config.hardware.model_dump(exclude={"timeout_minutes"}), device, setup, torch.__version__
        how = config.precision, config.parallel, config.batch, config.lora is None, code_digest()
        chosen = getattr(config.data, "cache_dir", None)
        folder = Path(chosen).expanduser() if chosen else user_cache("references")
        return folder / f"reference-{digest_of(what, where, how)}.safetensors"

    def _compute(
        self, samples: ComparisonSamples, indices: np.ndarray, objective: PreferenceObjective, start: RunStart
    ) -> np.ndarray:
        """Returns the engine's log-probabilities of these pairs. Every rank must call this.

        The micro-batches are those of training, so that the first step rounds alike even in half precision.
        """
        start.note(
            f"Computing the reference's log-probabilities of {len(indices):,} pairs of {_names(samples)}."
        )
        batch, results, noted = self._config.batch, [], time.monotonic()
        part = Evaluation(
            samples, micro_size=batch.micro_size, global_size=batch.global_size or batch.micro_size
        )
        part.output_rows = objective.pair_input
        for first in range(0, len(indices), step := _BATCHES_AT_ONCE * part.global_size):
            if time.monotonic() - noted > _SECONDS_BETWEEN_NOTES:
                start.note(f"  {first:,} are done.")
                noted = time.monotonic()
            part.indices = indices[first : first + step]
            results += start.runner.read(part, objective.log_probs)
        values = joined(results)["log_probs"].numpy()
        if len(bad := indices[~np.isfinite(values).all(1)]):
            owners, numbers = samples.locate(bad)
            raise TrainError(
                f"{samples.sets[owners[0]].place(numbers[0])}: the model that the run starts from gives this pair no "
                "finite log-probability. Use a wider `precision.dtype`, or a model that has not diverged."
            )
        return values


def _names(samples: ComparisonSamples) -> str:
    return ", ".join(pairs.file for pairs in samples.sets)


def _absolute(name: str | None) -> str | None:
    is_local = name and os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111  Never raises.
    return str(Path(name).expanduser().resolve()) if name and is_local else name


def _read_cache(file: Path, count: int) -> np.ndarray | None:
    """Returns a cache entry's values, or None if it is absent or damaged."""
    with suppress(OSError, SafetensorError):
        for name, values in load_file(file).items():
            if name == _checksum(values) and values.shape == (count, 2):
                return values
    return None


def _write_cache(file: Path, values: np.ndarray) -> None:
    with suppress(OSError):  # The run needs no cache, since its checkpoints have the values.
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft:
            draft.write_bytes(save({_checksum(values): values}))


def _checksum(values: np.ndarray) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()
