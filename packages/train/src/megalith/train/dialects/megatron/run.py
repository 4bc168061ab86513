"""Megatron's flags for checkpoints, validation and logs."""

from functools import partial
from pathlib import Path
from typing import Any

from megalith.indexed_data import is_url
from megalith.train.checkpoint.checkpoints import checkpoint_folders, find_checkpoint, list_checkpoints
from megalith.train.checkpoint.run_folder import SUBFOLDER_RUN, holds_weights_only
from megalith.train.dialects import rules
from megalith.train.dialects.megatron.rows import (
    idle,
    integer,
    many,
    on,
    only_with,
    unbuilt,
)
from megalith.train.dialects.option import (
    NOTE,
    Given,
    sets,
    switch,
    when,
    with_switch,
)
from megalith.train.errors import TrainError


def _load(path: Any, given: Given) -> dict[str, Any]:
    """Translates --load, which may mean resuming this run, resuming another, or only taking a model's weights."""
    if is_url(given.get("--load")) and "--finetune" not in given:
        raise TrainError(
            "--load is a URL. To start from that model's weights, add --finetune. To keep a run's checkpoints in "
            "object storage and resume from there, give the URL as megalith.checkpoint.mirror, and --save a folder."
        )
    is_run_folder = Path(path).resolve() == Path(given.get("--save", path)).resolve()
    subfolder, save = Path(path, SUBFOLDER_RUN), given.get("--save")
    if checkpoint_folders(subfolder) and not is_run_folder:
        path = str(subfolder)
    if "--ckpt-step" in given:
        path, is_run_folder = _at_step(Path(path), integer(given["--ckpt-step"])), False
    is_name = "--load" not in given and not is_run_folder and not Path(path).exists()
    if is_name or holds_weights_only(Path(path)) or _started_from(path, save):
        return {"init_from": path, **_after_foreign_model(save)}
    is_empty = not Path(path).exists() or not any(Path(path).iterdir())
    if "--finetune" in given and not (is_empty and "--pretrained-checkpoint" in given):
        return {"init_from": path, "checkpoint.resume": "never" if is_run_folder else "auto"}
    resume = (
        "required"
        if "--exit-on-missing-checkpoint" in given and "--pretrained-checkpoint" not in given
        else "auto"
    )
    if is_run_folder:
        return {"checkpoint.resume": resume} | ({} if save else {"run_dir": path})
    if is_empty and resume == "auto" and not _resumed_from(path, save):
        return {
            "checkpoint.resume": resume,
            NOTE: f"--load is {path}, which holds no checkpoint, so nothing is taken from it.",
        }
    return {"checkpoint.resume_from": path}


def _at_step(folder: Path, step: int) -> str:
    """Returns the path of the checkpoint of this step, which Megalith or Megatron-LM has saved in the folder."""
    ours = (one.path for one in list_checkpoints(folder) if one.progress.step == step)
    if not (found := next(ours, folder / f"iter_{step:07d}")).exists():
        raise TrainError(f"--ckpt-step is {step}, but {folder} has no checkpoint of that step.")
    return str(found)


def _resumed_from(path: str, save: str | None) -> bool:
    """Returns whether the run in `save` has already resumed from this path."""
    newest = find_checkpoint(Path(save)) if save else None
    return newest is not None and newest.config["checkpoint"]["resume_from"] == path


def _started_from(path: str, save: str | None) -> bool:
    """Returns whether the run in `save` has already taken its weights from this path, which no longer exists."""
    newest = find_checkpoint(Path(save)) if save and not Path(path).exists() else None
    return newest is not None and newest.config["init_from"] == path


def _after_foreign_model(save: str | None) -> dict[str, Any]:
    """Returns the run folder for --save. Megatron-LM's files are never changed, so among them it is a subfolder."""
    if save is None:
        return {}
    folder = str(Path(save, SUBFOLDER_RUN)) if holds_weights_only(Path(save)) else save
    return {"run_dir": folder, "checkpoint.resume": "auto"}


def _finetune(_: Any, given: Given) -> dict[str, Any]:
    """Refuses --finetune without weights to start from. It sets nothing itself."""
    if not {"--load", "--pretrained-model-name-or-path", "--pretrained-checkpoint"} & given.keys():
        raise TrainError("--finetune needs --load, to say which weights to start from.")
    return {}


def _profile_steps(_: Any, given: Given) -> dict[str, Any]:
    # Megatron counts the steps that are done when the trace starts and ends.
    start, end = given.get("--profile-step-start", 10), given.get("--profile-step-end", 12)
    return {"log.profile_steps": [integer(start) + 1, integer(end)]}


def _evaluation_batches(_: Any, given: Given) -> dict[str, Any]:
    """Returns how many batches of the training size hold the samples that Megatron would evaluate."""
    batches, size = integer(given.get("--eval-iters", 100)), integer(given.get("--global-batch-size", 0))
    if size and "--eval-global-batch-size" in given:
        batches = -(-batches * integer(given["--eval-global-batch-size"]) // size)
    return {"validation.batches": batches, "validation.test_batches": batches}


def _value_and_switch(field: str, switch: str, value: Any, _: Given) -> dict[str, Any]:
    """Sets a field to the value, and turns on the switch that makes that field count."""
    return {field: value, switch: True} if value else {}


_CHECKPOINTS = [
    sets("--save", "run_dir"),
    sets("--save-interval", "checkpoint.every"),
    sets("--persistent-save-interval", "checkpoint.every"),
    sets(
        "--non-persistent-save-interval",
        "checkpoint.every",
        note="These checkpoints are kept like any other.",
    ),
    sets(
        "--pretrained-checkpoint",
        "init_from",
        lambda path, given: {"init_from": path, **_after_foreign_model(given.get("--save"))},
    ),
    *(
        sets(
            flag,
            "checkpoint.resume_from checkpoint.resume init_from",
            _load,
            "Equal to --save, reruns resume. From a Megatron-LM, NeMo or Hugging Face model only the weights "
            f"are taken; if --save names the same folder, the run goes into {SUBFOLDER_RUN}/ inside it.",
        )
        for flag in ("--load", "--pretrained-model-name-or-path")
    ),
    switch(sets("--finetune", "init_from", _finetune, "Take only the weights from --load.")),
    *only_with(
        "load",
        [
            sets("--ckpt-step", "checkpoint.resume_from", lambda _, __: {}, "Picks a checkpoint of --load."),
            switch(sets("--exit-on-missing-checkpoint", "checkpoint.resume", lambda _, __: {})),
        ],
    ),
    *when(
        lambda given: "--finetune" not in given,
        "With --finetune the optimizer starts anew anyway, and a rerun resumes with its own.",
        [on("--no-load-optim", {"checkpoint.load_optimizer": False})],
    ),
    *idle(
        "no-save-optim", "A checkpoint is always whole, so that no run is lost; model/ has the weights alone."
    ),
    *idle(
        "no-load-rng no-save-rng te-rng-tracker inference-rng-tracker",
        "Randomness follows from the seed and the step.",
    ),
    *idle(
        "use-checkpoint-args use-mp-args-from-checkpoint-args no-use-tokenizer-model-from-checkpoint-args "
        "disable-use-tokenizer-model-from-checkpoint-args",
        "What the flags leave out comes from the checkpoint, and what contradicts it is refused.",
    ),
    *idle(
        "async-save async-strategy async-ckpt-* use-persistent-ckpt-worker",
        "Checkpoints are written in the background already.",
    ),
    *idle(
        "save-retain-interval", "Every checkpoint is kept, unless megalith.checkpoint.keep says otherwise."
    ),
    *idle(
        """
        ckpt-* no-ckpt-* disable-ckpt-* dist-ckpt-* use-dist-ckpt auto-detect-ckpt-format non-persistent-* replication*
        no-strict-fsdp-dtensor-load disable-strict-fsdp-dtensor-load distrib-optim-fully-reshardable-mem-efficient
        no-save-tokenizer-assets disable-save-tokenizer-assets verify-integrity
    """,
        rules.OWN_CHECKPOINTS,
    ),
    *unbuilt("ckpt-convert-format ckpt-convert-save load-model-opt-format", "Use `megalith convert`."),
    *unbuilt("override-ckpt-iteration", "A resume keeps its step; --finetune starts at 0."),
    sets("--exit-interval", "duration.pause_every"),
    sets("--exit-duration-in-mins", "duration.pause_after_minutes"),
    *unbuilt(
        "exit-signal",
        "A run saves and exits on SIGTERM or SIGINT; have the scheduler send one of those.",
        "SIGTERM",
        "SIGINT",
    ),
    *idle(
        """
        exit-signal-handler* adlr-autoresume* enable-ft-package calc-ft-timeouts ft-num-warmup-iters inprocess-*
        rerun-mode check-for-spiky-loss check-for-large-grads no-check-for-nan-in-loss-and-grad
        check-weight-hash-across-dp-replicas-interval
    """,
        rules.OWN_RECOVERY,
    ),
]

_VALIDATION = [
    sets("--eval-interval", "validation.every"),
    sets("--eval-iters", "validation.batches validation.test_batches", _evaluation_batches),
    sets(
        "--eval-global-batch-size",
        "validation.batches validation.test_batches",
        _evaluation_batches,
        "The same samples are scored, in batches of the training size.",
    ),
    on("--full-validation", {"validation.batches": None, "validation.drop_last": False}),
    *unbuilt("skip-train", "Score a model with `megalith test`."),
    *idle(
        "multiple-validation-sets validation-set-names",
        "Validation gives one loss over its datasets; `megalith test` scores one alone.",
    ),
    *idle(
        "eval-micro-batch-size start-eval-at-iter",
        "Validation uses the training batch sizes, and runs at every interval.",
    ),
]

_LOGS = [
    sets("--log-interval", "log.every"),
    sets("--logging-path", "log.file"),
    sets(
        "--tensorboard-dir",
        "log.tensorboard_dir log.tensorboard",
        partial(_value_and_switch, "log.tensorboard_dir", "log.tensorboard"),
    ),
    sets("--tensorboard-queue-size", "log.tensorboard_queue"),
    *idle("tensorboard-log-interval", "TensorBoard gets the rows of --log-interval."),
    on("--log-timers-to-tensorboard", {"log.timers": True}),
    on("--log-batch-size-to-tensorboard", {"log.batch_size": True}),
    on("--log-validation-ppl-to-tensorboard", {"log.perplexity": True}),
    *idle("log-throughput", "Tokens per second are always logged."),
    switch(sets("--profile", "log.profile_steps", _profile_steps, "Writes a PyTorch profiler trace.")),
    *with_switch(
        "--profile",
        [
            *(sets(f"--profile-step-{end}", "log.profile_steps", _profile_steps) for end in ("start", "end")),
            many(sets("--profile-ranks", "log.profile_ranks")),
        ],
    ),
    *idle(
        "use-pytorch-profiler pytorch-profiler-collect-* record-shapes nvtx-ranges record-memory-history "
        "memory-snapshot-path",
        "--profile writes PyTorch's usual trace.",
    ),
    sets(
        "--wandb-project",
        "log.wandb_project log.wandb",
        partial(_value_and_switch, "log.wandb_project", "log.wandb"),
    ),
    sets("--wandb-exp-name", "log.wandb_name"),
    sets("--wandb-entity", "log.wandb_entity"),
    *idle(
        """
        log-params-norm log-num-zeros-in-grad log-memory-to-tensorboard log-memory-interval log-device-memory-used
        log-world-size-to-tensorboard log-progress log-energy log-max-attention-logit log-straggler logging-level
        no-log-* disable-log-* timing-log-* no-barrier-with-level-1-timing wandb-save-dir enable-one-logger
        no-one-logger one-logger-* app-tag-run-* otel-* straggler-* disable-straggler-on-startup config-logger-dir
        run-workload-inspector-server gpu-sniff-test-interval flight-recorder-* no-flight-recorder-*
        disable-flight-recorder-* dump-param-to-param-group-map save-params-interval save-activations-interval
        save-wgrads-interval save-dgrads-interval test-mode
    """,
        rules.OWN_LOGS,
    ),
]

OPTIONS = [*_CHECKPOINTS, *_VALIDATION, *_LOGS]
