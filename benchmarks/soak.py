"""Kills a run again and again, and compares its end with an unbroken run's, bit for bit.

    python benchmarks/soak.py --ranks 1 4 --kills 50

Each kill is a SIGKILL, of one rank or of all. It comes while a checkpoint is being written, at a random moment
of a random step, or while the run is starting.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from megalith.indexed_data import IndexedDatasetWriter
from megalith.parallel import RankError, launch
from megalith.train import load_settings
from megalith.train.engine.rank import run_rank
from megalith.train.preflight.job import prepare_job

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"word{number}" for number in range(96))]
MOMENTS = ("save", "step", "save", "step", "start")
STEPS_PER_KILL = 3


class Outcome(NamedTuple):
    steps: int
    kills: int
    torn_saves: int
    """Kills that left a half-written checkpoint."""
    differences: list[str]


def write_settings(folder: Path, ranks: int, steps: int) -> Path:
    """A tiny GPT with dropout, a ramp-up and a schedule, so that every kind of state matters."""
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    rng = random.Random(0)
    with IndexedDatasetWriter(folder / "data", vocab_size=len(VOCABULARY)) as writer:
        for _ in range(200):
            writer.add_document([rng.choices(range(5, len(VOCABULARY)), k=rng.randint(5, 60))])
    settings = {
        "model": {"family": "gpt", "num_layers": 2, "hidden_size": 16, "num_heads": 2, "max_positions": 16},
        "tokenizer": {"type": "BertWordPieceLowerCase", "vocab_file": str(folder / "vocab.txt")},
        "data": {"prefixes": str(folder / "data"), "split": "90,10,0", "seq_length": 16},
        "batch": {"micro_size": 4, "global_size": 16, "ramp": [8, 8, 24]},
        "duration": {"steps": steps},
        "optimizer": {"lr": 0.01},
        "schedule": {"kind": "cosine", "warmup": 3},
        "precision": {"dtype": "fp32"},
        "hardware": {"accelerator": "cpu", "devices": ranks},
        "parallel": {"pipeline": 2, "sharding": "optimizer"} if ranks > 1 else {},
        "validation": {"every": 5, "batches": 1},
        "checkpoint": {"every": 2, "keep": 1},
        "log": {"every": 1, "progress": False, "tensorboard": False},
    }
    (folder / "soak.yaml").write_text(yaml.safe_dump(settings))
    return folder / "soak.yaml"


def run(settings: Path, run_dir: Path, ranks: int) -> None:
    """As `megalith train` does, except that a lone rank gets a process of its own too."""
    launch(run_rank, ranks, prepare_job(load_settings([settings, f"run_dir={run_dir}"]).config))


def rows(run_dir: Path) -> list[tuple[object, ...]]:
    logged = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [tuple(map(row.get, ("step", "loss", "grad_norm", "lr", "val_loss"))) for row in logged]


def has_logged(run_dir: Path, step: int, since: float) -> bool:
    with suppress(OSError, ValueError, IndexError):
        return (run_dir / "metrics.jsonl").stat().st_mtime > since and rows(run_dir)[-1][0] >= step
    return False


def drafts(run_dir: Path) -> set[Path]:
    return set(run_dir.glob("checkpoints/.*.partial"))


def is_killed(settings: Path, run_dir: Path, ranks: int, moment: str, step: int, rng: random.Random) -> bool:
    """Runs until that moment, some time after that step. False if the run has ended first."""
    others, began, ended = set(multiprocessing.active_children()), time.time(), threading.Event()

    def wait_until(condition: Callable[[], object]) -> None:
        while not condition() and not ended.wait(0.005):
            pass

    def kill() -> None:
        wait_until(lambda: len(set(multiprocessing.active_children()) - others) == ranks)
        victims = sorted(set(multiprocessing.active_children()) - others, key=lambda process: process.name)
        if moment != "start":
            wait_until(lambda: has_logged(run_dir, step, began))
        if moment == "save":
            wait_until(lambda: drafts(run_dir))
        if not ended.wait(rng.uniform(0, {"save": 0.02, "step": 0.1, "start": 0.5}[moment])):
            for process in rng.sample(victims, rng.choice([1, len(victims)])):
                process.kill()

    killer = threading.Thread(target=kill)
    killer.start()
    try:
        run(settings, run_dir, ranks)
    except RankError as error:
        if "was killed" not in str(error):
            raise
        return True
    finally:
        ended.set()
        killer.join()
    return False


def soak(folder: Path, ranks: int, kills: int, seed: int = 0) -> Outcome:
    rng, steps = random.Random(seed), STEPS_PER_KILL * (kills + 2)
    settings, unbroken, broken = write_settings(folder, ranks, steps), folder / "unbroken", folder / "broken"
    run(settings, unbroken, ranks)
    targets = sorted(rng.sample(range(2, STEPS_PER_KILL * kills), kills))
    landed = torn = 0
    while landed < kills:
        earlier = drafts(broken)
        # Should the run outpace its killer and finish, the kills that are left hit its restarts.
        moment = "start" if (broken / "model").exists() else MOMENTS[landed % len(MOMENTS)]
        landed += is_killed(settings, broken, ranks, moment, targets[landed], rng)
        torn += bool(drafts(broken) - earlier)
    run(settings, broken, ranks)
    checks = {"weights": lambda run_dir: (run_dir / "model/model.safetensors").read_bytes(), "metrics": rows}
    return Outcome(
        steps, landed, torn, [name for name, read in checks.items() if read(broken) != read(unbroken)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", choices=(1, 2, 4), default=[1, 4])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            outcome = soak(Path(folder), ranks, options.kills, options.seed)
        verdict = f"{' and '.join(outcome.differences)} DIFFER" if outcome.differences else "identical"
        print(
            f"ranks {ranks}: {outcome.steps} steps, {outcome.kills} kills, {outcome.torn_saves} of them in a save; "
            f"{verdict}",
            flush=True,
        )
        if outcome.differences:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
