"""One training loop for BERT, GPT, T5 and your own models, from native, NeMo or Megatron settings."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megalith.train.api import evaluate, train
    from megalith.train.checkpoint.data_files import DataFile
    from megalith.train.checkpoint.outputs import open_output
    from megalith.train.config.registry import input_files, task_options
    from megalith.train.config.run import RunConfig
    from megalith.train.dialects.lookup import explain, migrate, options_page
    from megalith.train.dialects.settings import Settings, load_settings
    from megalith.train.errors import Problem, TrainError
    from megalith.train.inference.conversion import convert
    from megalith.train.inference.prediction import Predictor
    from megalith.train.interfaces.callback import Callback, Run
    from megalith.train.interfaces.data import Order, Portion, Rows, Samples, TrainingData
    from megalith.train.interfaces.evaluation import Evaluation, Runner
    from megalith.train.interfaces.joint_loss import CachedGradient, JointBatch, JointSamples
    from megalith.train.interfaces.objective import Objective
    from megalith.train.interfaces.optimizer import Optimizer, TrainedParameter
    from megalith.train.interfaces.parts import Parts
    from megalith.train.interfaces.plugin import Plugin
    from megalith.train.interfaces.predict_job import Decoding
    from megalith.train.interfaces.simple import SimpleTask
    from megalith.train.interfaces.spec import FrozenModel, Layout, ModelSpec, Prepared, Stages
    from megalith.train.interfaces.task import RunStart, Task
    from megalith.train.interfaces.transform import Site, Transform
    from megalith.train.model.specs.pretrained import PretrainedSpec
    from megalith.train.model.specs.transformer import TransformerSpec
    from megalith.train.tasks.shared.text import open_tokenizer
    from megalith.train.tools.commands import check, doctor, plan, report, show_batch
    from megalith.train.tools.sweeps.record import Sweep
    from megalith.train.tools.sweeps.running import sweep

__all__ = [
    "CachedGradient",
    "Callback",
    "DataFile",
    "Decoding",
    "Evaluation",
    "FrozenModel",
    "JointBatch",
    "JointSamples",
    "Layout",
    "ModelSpec",
    "Objective",
    "Optimizer",
    "Order",
    "Parts",
    "Plugin",
    "Portion",
    "Predictor",
    "Prepared",
    "PretrainedSpec",
    "Problem",
    "Rows",
    "Run",
    "RunConfig",
    "RunStart",
    "Runner",
    "Samples",
    "Settings",
    "SimpleTask",
    "Site",
    "Stages",
    "Sweep",
    "Task",
    "TrainError",
    "TrainedParameter",
    "TrainingData",
    "Transform",
    "TransformerSpec",
    "check",
    "convert",
    "doctor",
    "evaluate",
    "explain",
    "input_files",
    "load_settings",
    "migrate",
    "open_output",
    "open_tokenizer",
    "options_page",
    "plan",
    "report",
    "show_batch",
    "sweep",
    "task_options",
    "train",
]

# Each name is imported when it is first used, so that reading settings does not wait for torch, nor `--help` for numpy.
_EXPORTS = {
    "api": ("evaluate", "train"),
    "checkpoint.data_files": ("DataFile",),
    "checkpoint.outputs": ("open_output",),
    "config.registry": ("input_files", "task_options"),
    "config.run": ("RunConfig",),
    "dialects.lookup": ("explain", "migrate", "options_page"),
    "dialects.settings": ("Settings", "load_settings"),
    "errors": ("Problem", "TrainError"),
    "inference.conversion": ("convert",),
    "inference.prediction": ("Predictor",),
    "interfaces.callback": ("Callback", "Run"),
    "interfaces.data": ("Order", "Portion", "Rows", "Samples", "TrainingData"),
    "interfaces.evaluation": ("Evaluation", "Runner"),
    "interfaces.joint_loss": ("CachedGradient", "JointBatch", "JointSamples"),
    "interfaces.objective": ("Objective",),
    "interfaces.optimizer": ("Optimizer", "TrainedParameter"),
    "interfaces.parts": ("Parts",),
    "interfaces.plugin": ("Plugin",),
    "interfaces.predict_job": ("Decoding",),
    "interfaces.simple": ("SimpleTask",),
    "interfaces.spec": ("FrozenModel", "Layout", "ModelSpec", "Prepared", "Stages"),
    "interfaces.task": ("RunStart", "Task"),
    "interfaces.transform": ("Site", "Transform"),
    "model.specs.pretrained": ("PretrainedSpec",),
    "model.specs.transformer": ("TransformerSpec",),
    "tasks.shared.text": ("open_tokenizer",),
    "tools.commands": ("check", "doctor", "plan", "report", "show_batch"),
    "tools.sweeps.record": ("Sweep",),
    "tools.sweeps.running": ("sweep",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports an exported name when it is first used, so that importing the package is quick."""
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
