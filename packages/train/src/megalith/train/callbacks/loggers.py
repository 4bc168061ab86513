"""The callbacks that log a run: to metrics.jsonl, a text log, TensorBoard, and Weights & Biases."""

import json
import uuid
from collections import deque
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

from megalith.train.checkpoint.files import json_safe, write_text
from megalith.train.checkpoint.run_folder import METRICS, WANDB_ID
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.callback import Callback, Row, Run


def loggers(config: RunConfig) -> list[Callback]:
    """Returns rank 0's loggers. metrics.jsonl is part of the run, and any other is dropped if it fails."""
    log = config.log
    return [
        _Metrics(Path(config.run_dir, METRICS)),
        *([_TextLog(Path(log.file))] if log.file else ()),
        *([_TensorBoard()] if log.tensorboard else ()),
        *([_Wandb()] if log.wandb else ()),
    ]


class _Logger(Callback):
    """The base of the loggers, which closes whatever they opened."""

    is_optional = True

    def __init__(self) -> None:
        self._opened = ExitStack()

    def close(self) -> None:
        self._opened.close()


class _TextLog(_Logger):
    """Appends a line of text for each row of metrics to a file."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    @property
    def name(self) -> str:
        return f"the log {self._path}"

    def on_start(self, run: Run) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._opened.enter_context(self._path.open("a", encoding="utf-8", buffering=1))

    def on_row(self, run: Run, row: Row) -> None:
        values = " | ".join(f"{name} {value:.6g}" for name, value in _scalars(row).items())
        self._file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} step {row['step']} | {values}\n")


class _Metrics(_TextLog):
    """Appends each row to metrics.jsonl. If that fails, so does the run."""

    is_optional = False

    def on_row(self, run: Run, row: Row) -> None:
        self._file.write(json.dumps(json_safe(row)) + "\n")


class _TensorBoard(_Logger):
    """Writes each row's numbers to a TensorBoard event file."""

    name = "TensorBoard"

    def on_start(self, run: Run) -> None:
        from megalith.train.callbacks.events import EventFile

        log = run.config.log
        folder = Path(log.tensorboard_dir or run.folder / "tensorboard")
        self._events = self._opened.enter_context(closing(EventFile(folder, log.tensorboard_queue, run.step)))
        # Only whole steps can be withdrawn, and a finished run's test row goes from the one that it resumes at.
        with (run.folder / METRICS).open(encoding="utf-8") as lines:
            for row in map(json.loads, deque(lines, 3)):
                if row["step"] == run.step:
                    self.on_row(run, row)

    def on_row(self, run: Run, row: Row) -> None:
        self._events.add(row["step"], _scalars(row))


class _Wandb(_Logger):
    """Sends each row's numbers to Weights & Biases. A resumed run goes on in the same charts."""

    name = "Weights & Biases"

    def on_start(self, run: Run) -> None:
        import wandb

        config, id_file = (
            run.config,
            run.folder / WANDB_ID,
        )  # So that a resumed run goes on in the same charts.
        if not id_file.exists():
            write_text(id_file, uuid.uuid4().hex)
        try:
            self._charts = wandb.init(
                project=config.log.wandb_project,
                name=config.log.wandb_name,
                entity=config.log.wandb_entity,
                id=id_file.read_text(),
                resume="allow",
                dir=config.run_dir,
                config=config.model_dump(mode="json"),
            )
        except wandb.Error as error:
            raise TrainError(f"run `wandb login`, or set WANDB_MODE=offline: {error}") from error
        self._opened.callback(self._charts.finish)
        # Its own step counter cannot go back, which ours does after a crash.
        self._charts.define_metric("*", step_metric="step")

    def on_row(self, run: Run, row: Row) -> None:
        self._charts.log({"step": row["step"], **_scalars(row)})


def _scalars(row: Row) -> dict[str, float]:
    """Returns a row's numbers. An expert layer's load becomes the shares of its idlest and its busiest expert."""
    scalars = {name: value for name, value in json_safe(row).items() if isinstance(value, int | float)}
    for layer, loads in enumerate(row.get("expert_load", ())):
        for name, extreme in (("min", min), ("max", max)):
            scalars[f"expert_load/layer_{layer}_{name}"] = extreme(loads) / max(sum(loads), 1)
    del scalars["step"]
    return scalars
