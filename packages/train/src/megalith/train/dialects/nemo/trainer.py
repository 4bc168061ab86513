"""The `trainer` and `exp_manager` keys, which all NeMo 1.x files share, and those that its Launcher adds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.nemo import optim
from megalith.train.dialects.option import (
    Given,
    Option,
    Rule,
    chooses,
    converts,
    no_effect,
    refused,
    sets,
    switch,
    under,
    with_switch,
)

DEFAULTS = {
    "run_dir": "nemo_experiments/default",
    "precision.dtype": "fp32",
    "optimizer.clip": 0,
    "optimizer.weight_decay": 0,
    "validation.sanity_batches": 2,
    "checkpoint.resume": "never",
    "log.every": 50,
}


def _count_or_fraction(key: str, count: str, fraction: str) -> Option:
    """Returns the row of a key whose integer sets the field `count`, and whose float up to 1.0 sets `fraction`."""

    def rule(value: Any, _: Mapping[str, Any]) -> dict[str, Any]:
        is_fraction = isinstance(value, float) and value <= 1
        return {fraction if is_fraction else count: value}

    return sets(key, f"{count} {fraction}", rule, "An integer is a count, and a float up to 1.0 a fraction.")


def _run_dir(_: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the run's folder: `explicit_log_dir`, or else exp_dir/name/version."""
    parent = given.get("exp_manager.exp_dir", "nemo_experiments")
    parts = (parent, given.get("exp_manager.name", "default"), given.get("exp_manager.version", ""))
    return {"run_dir": given.get("exp_manager.explicit_log_dir", str(Path(*map(str, parts))))}


def _resume(_: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Translates NeMo's two resume switches into never, auto or required."""
    if not rules.truth(given.get("exp_manager.resume_if_exists", False)):
        return {"checkpoint.resume": "never"}
    optional = rules.truth(given.get("exp_manager.resume_ignore_no_checkpoint", False))
    return {"checkpoint.resume": "auto" if optional else "required"}


def _save_nemo(key: str, when: str) -> Option:
    """Returns the option for a switch that writes a .nemo archive, named after the experiment, at `when`."""

    def rule(value: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        name = Path(str(given.get("exp_manager.name", "default"))).name
        return {"checkpoint.save_nemo": when, "checkpoint.nemo_name": name} if rules.truth(value) else {}

    return switch(sets(key, "checkpoint.save_nemo checkpoint.nemo_name", rule, "Off unless it is set."))


def _minutes(value: Any, _: Given) -> dict[str, Any]:
    """Translates Lightning's DD:HH:MM:SS, which YAML 1.1 sometimes reads as a number in base 60."""
    days, rest = divmod(value, 60**3) if isinstance(value, int) else (0, 0)
    parts: list[Any] = (
        [days, rest // 3600, rest // 60 % 60, rest % 60] if isinstance(value, int) else str(value).split(":")
    )
    if len(parts) != 4:
        raise ValueError("write it as DD:HH:MM:SS")
    return {
        "duration.pause_after_minutes": sum(
            float(n) * unit for n, unit in zip(parts, (1440, 60, 1, 1 / 60), strict=True)
        )
    }


def _time_part(_: Any, given: Given) -> dict[str, Any]:
    """Translates a max_time that is given as a mapping of weeks, days and so on."""
    return {
        "duration.pause_after_minutes": sum(
            float(given.get(f"trainer.max_time.{name}", 0)) * size for name, size in _UNITS.items()
        )
    }


def _gpus(value: Any, _: Given) -> dict[str, Any]:
    """Translates `trainer.gpus`, where 0 means the CPU and -1 every GPU."""
    return {
        "hardware.devices": None if value in (-1, 0) else value,
        "hardware.accelerator": "gpu" if value else "cpu",
    }


def _checkpoint_folder(value: Any, _: Given) -> dict[str, Any]:
    if "://" in str(value):
        raise ValueError("checkpoints go to a local or mounted folder")
    return {"run_dir": value}


def _early_stopping(value: Any, _: Given) -> dict[str, Any]:
    return {"duration.patience": 10, "duration.min_delta": 0.001} if rules.truth(value) else {}


def _stopping_monitor(value: Any, given: Given) -> dict[str, Any]:
    """Refuses early stopping on another value than the one that ranks the checkpoints."""
    ranked = given.get("exp_manager.checkpoint_callback_params.monitor", "val_loss")
    if value != ranked and {value, ranked} != {"val_loss", "validation_loss"}:
        raise ValueError(f"a run stops by the value that ranks its checkpoints; use {ranked}")
    return {}


_UNITS = {"weeks": 10080, "days": 1440, "hours": 60, "minutes": 1, "seconds": 1 / 60}


def _shared(keys: str, field: str, rule: Rule) -> list[Option]:
    """Returns rows for several keys, separated by spaces, that one rule reads together."""
    return [sets(key, field, rule) for key in keys.split()]


_TRAINER = [
    converts("devices", "hardware.devices", lambda value: None if value in (-1, "auto") else value),
    sets("num_nodes", "hardware.nodes"),
    chooses(
        "accelerator", "hardware.accelerator", {"gpu": "gpu", "cuda": "gpu", "cpu": "cpu", "auto": "auto"}
    ),
    chooses("precision", "precision.dtype", rules.PRECISIONS),
    converts("max_steps", "duration.steps", rules.limit),
    converts("max_epochs", "duration.epochs", rules.limit),
    sets("log_every_n_steps", "log.every"),
    sets("enable_progress_bar", "log.progress"),
    _count_or_fraction("val_check_interval", "validation.every", "validation.every_epochs"),
    sets("check_val_every_n_epoch", "validation.every_epochs"),
    _count_or_fraction("limit_val_batches", "validation.batches", "validation.fraction"),
    _count_or_fraction("limit_test_batches", "validation.test_batches", "validation.test_fraction"),
    sets("num_sanity_val_steps", "validation.sanity_batches"),
    sets("accumulate_grad_batches", "batch.accumulation"),
    converts("gradient_clip_val", "optimizer.clip", lambda value: max(float(value), 0)),
    sets("resume_from_checkpoint", "checkpoint.resume_from"),
    sets("gpus", "hardware.devices hardware.accelerator", _gpus),
    sets("max_time", "duration.pause_after_minutes", _minutes, "DD:HH:MM:SS, counted anew at each start."),
    *_shared(" ".join(f"max_time.{unit}" for unit in _UNITS), "duration.pause_after_minutes", _time_part),
    *refused("limit_train_batches", "Shorten the run with trainer.max_steps.", (1.0,)),
    *refused(
        "fast_dev_run overfit_batches",
        "Try the settings with `megalith check`, or with a small trainer.max_steps.",
    ),
    *refused("gradient_clip_algorithm", "Gradients are clipped by their norm; use norm.", ("norm",)),
    *refused(
        "min_epochs min_steps callbacks plugins", "Lightning is not used; docs/extending.md shows callbacks."
    ),
    *no_effect("amp_level", "trainer.precision sets the type of the products; master weights stay in fp32."),
    *no_effect(
        """
        deterministic inference_mode profiler detect_anomaly barebones sync_batchnorm reload_dataloaders_every_n_epochs
        amp_backend progress_bar_refresh_rate weights_summary flush_logs_every_n_steps track_grad_norm
    """,
        "It tunes or watches Lightning, which is not used.",
    ),
    *no_effect(
        "logger enable_checkpointing checkpoint_callback default_root_dir",
        "Logs and checkpoints follow exp_manager alone.",
    ),
    *no_effect(
        "replace_sampler_ddp use_distributed_sampler",
        "The trainer always divides the samples among the ranks.",
    ),
    *no_effect("benchmark", "It tunes convolutions, and these models have none."),
    *no_effect("enable_model_summary", "A one-line summary is always shown."),
    *refused(
        "strategy",
        "The strategy follows from the other settings; remove it.",
        ("ddp", "auto", "ddp_spawn", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false"),
    ),
]

_CHECKPOINTS = [
    sets("monitor", "checkpoint.monitor"),
    sets("mode", "checkpoint.mode"),
    sets("save_top_k", "checkpoint.keep"),
    sets("filename", "checkpoint.name"),
    sets("save_best_model", "checkpoint.export_best"),
    converts("every_n_train_steps", "checkpoint.every", lambda value: value or None),
    *no_effect("model_parallel_size", "A checkpoint is one folder on every layout."),
    _save_nemo("save_nemo_on_train_end", "at_end"),
    _save_nemo("always_save_nemo", "always"),
    *no_effect("save_last", "The newest checkpoint is always kept."),
    sets("async_save", "checkpoint.background"),
    sets("dirpath", "run_dir", _checkpoint_folder, "It becomes the run folder, which holds the logs too."),
    *no_effect(
        "every_n_epochs save_on_train_epoch_end",
        "A run saves at each validation, at any every_n_train_steps, and at its end.",
    ),
    *no_effect(
        "verbose auto_insert_metric_name prefix postfix save_weights_only save_last_n_optim_states",
        rules.OWN_CHECKPOINTS,
    ),
    *refused("filepath train_time_interval train_time_interval.*", "Use dirpath and every_n_train_steps."),
]

_EXP_MANAGER = [
    *_shared("exp_dir version name explicit_log_dir", "run_dir", _run_dir),
    sets("create_tensorboard_logger", "log.tensorboard"),
    sets("create_wandb_logger", "log.wandb"),
    *with_switch(
        "exp_manager.create_wandb_logger",
        (sets(f"wandb_logger_kwargs.{key}", f"log.wandb_{key}") for key in ("project", "name", "entity")),
    ),
    *_shared("resume_if_exists resume_ignore_no_checkpoint", "checkpoint.resume", _resume),
    sets("resume_from_checkpoint", "checkpoint.resume_from"),
    sets("create_checkpoint_callback", "checkpoint.enabled"),
    *under("checkpoint_callback_params", _CHECKPOINTS),
    sets("max_time_per_run", "duration.pause_after_minutes", _minutes),
    switch(sets("create_early_stopping_callback", "duration.patience duration.min_delta", _early_stopping)),
    *with_switch(
        "exp_manager.create_early_stopping_callback",
        under(
            "early_stopping_callback_params",
            [
                sets("patience", "duration.patience"),
                sets("min_delta", "duration.min_delta"),
                sets("monitor", "checkpoint.monitor", _stopping_monitor),
                *refused(
                    "stopping_threshold divergence_threshold",
                    "A run stops only when its patience is over; remove it.",
                    (),
                ),
                *no_effect(
                    "*",
                    "The direction follows from the monitored value, which is read after each validation.",
                ),
            ],
        ),
    ),
    *refused("ema.enable", "No average of the weights is kept; set it to false."),
    *no_effect("ema.*", "It is read only with exp_manager.ema.enable."),
    *no_effect(
        """
        create_neptune_logger neptune_logger_kwargs.* create_mlflow_logger mlflow_logger_kwargs.* create_dllogger_logger
        dllogger_logger_kwargs.* create_clearml_logger clearml_logger_kwargs.* summary_writer_kwargs.*
        wandb_logger_kwargs.* log_step_timing step_timing_kwargs.* log_local_rank_0_only log_global_rank_0_only
        log_tflops_per_sec_per_gpu files_to_copy use_datetime_version
    """,
        rules.OWN_LOGS,
    ),
    *no_effect(
        """
        create_preemption_callback create_straggler_detection_callback straggler_detection_params.* seconds_to_sleep
        create_fault_tolerance_callback fault_tolerance.* resume_past_end disable_validation_on_resume
    """,
        rules.OWN_RECOVERY,
    ),
]

OPTIONS = [
    *no_effect("name", "It is only a label; exp_manager.name names the run folder."),
    sets("defaults", "", lambda _, __: {}, "The files that it names, beside this one, are merged in first."),
    *no_effect("hydra.*", "The working directory and Python's logging are never changed."),
    *no_effect(
        "run.* data_dir base_results_dir launcher_scripts_path",
        "It serves the Launcher, and counts only where other keys refer to it.",
    ),
    *no_effect("env_vars.*", "The environment is the launcher's to set."),
    *no_effect(
        "s3_checkpointing.*",
        "Checkpoints go to a local or mounted folder; megalith.checkpoint.mirror copies them to S3.",
    ),
    *under("trainer", _TRAINER),
    *under("exp_manager", _EXP_MANAGER),
    *optim.OPTIONS,
]
