"""The config of a whole run, and its sections for hardware, length, validation, checkpoints and logs."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megalith.models import ModelConfig
from megalith.train._common.urls import check_local
from megalith.train.config.data import DataConfig, TokenizerConfig
from megalith.train.config.layout import MemoryConfig, ParallelConfig
from megalith.train.config.lora import LoraConfig
from megalith.train.config.optimization import BatchConfig, OptimizerConfig, PrecisionConfig, ScheduleConfig
from megalith.train.config.section import PluginSection, Section
from megalith.train.config.task_settings import Strings
from megalith.train.config.teacher import TeacherConfig

OUTPUT_FILES = (
    *("log.file", "log.tensorboard_dir", "checkpoint.nemo_path"),
    *("data.validation.predictions_prefix", "data.test.predictions_prefix"),
)
"""The fields that name something which a run writes outside its folder."""
_LOCAL_PATHS = ("run_dir", *OUTPUT_FILES, "data.cache_dir", "data.object_cache", "checkpoint.resume_from")

_Fraction = Annotated[float, Field(ge=0, le=1)]


class HardwareConfig(Section):
    """Says which devices a run uses, and which kernels."""

    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    """Where to train; auto takes GPUs if there are any."""
    devices: NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """Ranks on each node, a list of GPU indices, or 0 for one CPU rank. Null: every GPU, or one CPU rank."""
    nodes: PositiveInt = 1
    """Machines. Each needs torchrun, srun, or NODE_RANK and MASTER_ADDR in its environment."""
    compile: bool | None = None
    """Compile each block with torch.compile; null does so on GPUs if the run is long enough to gain by it."""
    compile_backend: str = "inductor"
    """The torch.compile back end."""
    attention: Literal["auto", "flash", "cudnn", "math"] = "auto"
    """The attention kernel to try first. auto: flash (Triton for a bias) where lengths vary, else torch's choice."""
    kernels: Literal["torch", "apex"] = "torch"
    """Whose fused optimizer and norms to use. Checkpoints move freely between the two."""
    cuda_graphs: bool | None = None
    """Record each micro-batch's passes and the optimizer step as CUDA graphs; null does so wherever a GPU can."""
    timeout_minutes: PositiveFloat = 30
    """How long a rank waits for the others before it ends the job."""


class DurationConfig(Section):
    """Says how long a run is. The first limit that is reached ends it."""

    steps: PositiveInt | None = None
    """Optimizer steps, skipped ones included."""
    epochs: PositiveInt | None = None
    """Passes over the training data."""
    samples: PositiveInt | None = None
    """Training samples."""
    tokens: PositiveInt | None = None
    """Pretraining: tokens, counting each sample as data.seq_length. The step that reaches them is the last."""
    patience: PositiveInt | None = None
    """End after this many validations in a row without a better checkpoint.monitor, and export the best model."""
    min_delta: float = Field(0, ge=0)
    """The least improvement of checkpoint.monitor that counts as better for patience."""
    pause_every: PositiveInt | None = None
    """Save and exit at each multiple of this many steps; the same command then resumes."""
    pause_after_minutes: PositiveFloat | None = None
    """Save and exit after this long; the same command then resumes."""

    @property
    def limit_field(self) -> str:
        """Returns the dotted name of a limit that is set, for messages."""
        return next(
            f"duration.{name}" for name in ("steps", "samples", "tokens", "epochs") if getattr(self, name)
        )

    @model_validator(mode="after")
    def _finite(self) -> Self:
        """Refuses a run without a length, and `min_delta` without `patience`."""
        if self.patience is None:
            self.refuse_changed("duration", ("min_delta",), "needs `duration.patience` too")
        if not (self.steps or self.epochs or self.samples or self.tokens):
            raise ValueError("the run has no end: set `duration.steps` or `duration.epochs`")
        return self


class SuiteConfig(Section):
    """Names files that are scored as `megalith test` would. Any other key is one of its options, such as `shots`."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=r"^\w[\w.-]*$")
    """Each score is logged as validation_<name>_<score>."""
    files: Strings | None = None
    """What `megalith test` takes as --input. Only a suite with `lm_eval` has none."""


class ValidationConfig(Section):
    """Says when and how much to evaluate. Validation always starts from its first sample, and also ends the run."""

    every: PositiveInt | None = None
    """Steps between validations; null leaves it to every_epochs."""
    every_epochs: PositiveFloat = 1
    """Epochs between validations, such as 0.25. Below 1, each epoch's last comes at its end."""
    batches: NonNegativeInt | None = None
    """The most global batches in a validation; 0 turns it off and null is one whole pass."""
    fraction: _Fraction = 1
    """The share of the validation data to use."""
    test_batches: NonNegativeInt | None = None
    """The most global batches in the test pass that ends the run; 0 turns it off and null is one whole pass."""
    test_fraction: _Fraction = 1
    """The share of the test data to use."""
    drop_last: bool = False
    """Skip the last, partial batch and GPT's last, short sample. Pairs have a field of their own."""
    sanity_batches: NonNegativeInt = 0
    """Validation batches to try before training, unlogged, so that bad data fails early."""
    at_start: bool = False
    """Validate before the first step too, and log it as step 0."""
    suites: list[SuiteConfig] = Field([])
    """Files to score at each validation as `megalith test` does: each entry is a name, files and its options."""

    def limits(self, part: str) -> tuple[int | None, float]:
        """Returns the most batches of "validation" or "test", and the share of its data. Either at 0 turns it off."""
        return (
            (self.batches, self.fraction) if part == "validation" else (self.test_batches, self.test_fraction)
        )

    def count(self, part: str, available: int, global_size: int, drop_last: bool) -> int:
        """Returns how many of the available samples to evaluate. `drop_last` never drops the only batch."""
        batches, fraction = self.limits(part)
        count = max(1, int(available * fraction))
        if batches is not None:
            count = min(count, batches * global_size)
        return count - count % global_size if drop_last and count > global_size else count


class CheckpointConfig(Section):
    """Says when checkpoints are saved, which are kept, and how a run resumes."""

    enabled: bool = True
    """Save checkpoints: at the end, and as checkpoint.every and checkpoint.on_validation say."""
    every: PositiveInt | None = None
    """Steps between checkpoints."""
    on_validation: bool = True
    """Save whenever validation is due, even if there is no validation data."""
    background: bool = True
    """Copy the state to host memory, and write it while training goes on."""
    keep: int = Field(3, ge=-1)
    """How many of the best to keep besides the newest; -1 keeps all. With no metric, newer is better."""
    monitor: str = "val_loss"
    """The logged value that ranks checkpoints."""
    mode: Literal["auto", "min", "max"] = "auto"
    """Whether the lowest or the highest value is best; auto is the lowest of a loss and the highest of a score."""
    name: str = Field("{step}", pattern=r"^[^./][^/]*$")
    """A checkpoint folder's name; each {x} or {x:.2f} becomes x=value."""
    resume: Literal["auto", "required", "never"] = "auto"
    """Whether to resume from the newest checkpoint. A fresh start moves an earlier run's files to run_<n>/."""
    resume_from: str | None = None
    """A checkpoint, or another run's folder, to resume from instead."""
    mirror: str | None = None
    """A URL or a folder that gets a copy of each complete checkpoint. A run folder that is behind resumes from it."""
    load_optimizer: bool = True
    """False resumes the weights, the step and the data position, but starts the optimizer and its schedule anew."""
    load_schedule: bool = False
    """On a resume, keep the checkpoint's schedule and peak rate, whatever the settings now say."""
    export_best: bool | None = None
    """Test and export the best checkpoint's weights, and not the last step's; null does so with duration.patience."""
    nemo_path: str | None = Field(None, pattern=r"\.nemo$")
    """Also write the final model to this .nemo file, replacing one that Megalith wrote."""
    save_nemo: Literal["never", "at_end", "always"] = "never"
    """When to write checkpoints/<nemo_name>.nemo in the run folder; always is with each checkpoint too."""
    nemo_name: str = Field("model", pattern=r"^[^./][^/]*$")
    """The name of the archive that checkpoint.save_nemo writes."""

    @model_validator(mode="after")
    def _checkpoints_exist(self) -> Self:
        """Refuses a mirror or an export of the best model if no checkpoint is kept for it."""
        if not self.enabled:
            self.refuse_changed("checkpoint", ("mirror",), "needs `checkpoint.enabled`")
        if self.export_best and not (self.enabled and self.keep):
            raise ValueError(
                "`checkpoint.export_best` needs `checkpoint.enabled`, and `checkpoint.keep` not 0"
            )
        return self


class LogConfig(Section):
    """Says what is logged, and where."""

    every: PositiveInt = 10
    """Steps between training rows. The first step, the last and any skipped one are always logged."""
    progress: bool = True
    """Show the progress line."""
    file: str | None = None
    """Also append every row, as text, to this file."""
    tensorboard: bool = True
    """Write TensorBoard events."""
    tensorboard_dir: str | None = None
    """Where events go; null is tensorboard/ in the run folder."""
    tensorboard_queue: PositiveInt = 1000
    """Events that are buffered before a flush."""
    wandb: bool = False
    """Log to Weights & Biases."""
    wandb_project: str | None = None
    """The Weights & Biases project."""
    wandb_name: str | None = None
    """The run's name in Weights & Biases."""
    wandb_entity: str | None = None
    """The user or team that owns the project."""
    timers: bool = False
    """Log the seconds that a step took and that it waited for data."""
    batch_size: bool = False
    """Log the global batch size."""
    perplexity: bool = False
    """Log validation and test perplexity, as monitoring val_perplexity does too."""
    profile_steps: tuple[PositiveInt, PositiveInt] | None = None
    """[first, last]: write a profiler trace of these steps to profile/ in the run folder."""
    profile_ranks: list[NonNegativeInt] = Field([0], min_length=1)
    """The ranks that write a profiler trace."""

    @model_validator(mode="after")
    def _profile_is_whole(self) -> Self:
        """Refuses ranks to profile without steps, and steps in the wrong order."""
        if self.profile_steps is None:
            self.refuse_changed("log", ("profile_ranks",), "needs `log.profile_steps` too")
        elif self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError("`log.profile_steps` must give the first step, then the last")
        return self


class RunConfig(Section):
    """Holds everything that shapes a run. A run folder's `config.yaml` is this config, with every value filled in."""

    version: Literal[3] = 3
    """The version of this format."""
    run_dir: str = "runs/default"
    """The run folder: config, metrics, checkpoints and the final model."""
    seed: int = Field(1234, ge=0, lt=2**31)
    """Decides the initial weights, the data order, masking and dropout."""
    init_from: str | None = None
    """Start from a run, checkpoint, or Hugging Face, NeMo or Megatron-LM model. It fills in model and tokenizer."""
    init_hparams: str | None = None
    """A Lightning hparams.yaml, or a file with NeMo's model keys, in place of the settings that init_from holds."""
    model: ModelConfig | None = None
    lora: LoraConfig | None = None
    teacher: TeacherConfig | None = None
    tokenizer: TokenizerConfig | None = None
    data: DataConfig
    batch: BatchConfig
    duration: DurationConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig = ScheduleConfig()
    precision: PrecisionConfig = PrecisionConfig()
    hardware: HardwareConfig = HardwareConfig()
    parallel: ParallelConfig = ParallelConfig()
    memory: MemoryConfig = MemoryConfig()
    validation: ValidationConfig = ValidationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    callbacks: list[PluginSection] = Field([])
    """Your own code that follows the run: each entry is {kind: module:Class}, with that class's options."""
    plugin_path: str | None = None
    """Where a plug-in's module is looked for before Python's path; null is beside the YAML file."""

    @property
    def plugins(self) -> dict[str, PluginSection]:
        """Returns the sections that name a plug-in, by their keys, such as "data" or "callbacks.0"."""
        sections = {"data": self.data, "optimizer": self.optimizer}
        listed = {f"callbacks.{number}": section for number, section in enumerate(self.callbacks)}
        return {key: one for key, one in sections.items() if isinstance(one, PluginSection)} | listed

    @property
    def new_run_advice(self) -> str:
        """Returns the advice on how to start a new run, for messages that refuse a resume."""
        if self.checkpoint.mirror:  # An empty run folder would resume from it.
            start = "leave out `checkpoint.resume_from` and " if self.checkpoint.resume_from else ""
            return f"for a new run, {start}choose another `run_dir` and another `checkpoint.mirror`"
        if self.checkpoint.resume_from:
            return "for a new run, leave out `checkpoint.resume_from` and choose another `run_dir`"
        return "for a new run, add megalith.checkpoint.resume=never to set this one aside, or use another `run_dir`"

    @model_validator(mode="after")
    def _paths_are_local(self) -> Self:
        for field in _LOCAL_PATHS:
            value: object = self
            for name in field.split("."):
                value = getattr(value, name, None)
            check_local(value, f"`{field}`", ValueError)
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        """Refuses settings in different sections that contradict each other, and a run without a model."""
        mirror, folder = self.checkpoint.mirror, Path(self.run_dir)
        if mirror and Path(mirror.removeprefix("file://")).expanduser().resolve().is_relative_to(
            folder.resolve()
        ):
            raise ValueError(
                "`checkpoint.mirror` is inside `run_dir`; name a URL, or a folder on another disk"
            )
        if self.init_hparams and not self.init_from:
            raise ValueError("`init_hparams` describes a checkpoint, but `init_from` names none")
        if self.model is None and "data" not in self.plugins:
            raise ValueError("there is no model: set `init_from`, or `model.family` and its sizes")
        if self.teacher and not self.data.takes_teacher:
            raise ValueError(
                f"`teacher.model` is for pretraining, chat, classification and tagging, not {self.data.kind}; remove it"
            )
        if self.schedule.min_lr > self.optimizer.lr:
            raise ValueError(
                f"`schedule.min_lr` ({self.schedule.min_lr}) is above `optimizer.lr` ({self.optimizer.lr}); lower it"
            )
        return self
