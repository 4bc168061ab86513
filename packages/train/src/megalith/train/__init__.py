"""One training loop for BERT, GPT, T5 and your own models, from native, NeMo or Megatron settings."""

from importlib import import_module
from typing import TYPE_CHECKING

from megalith.train.api import check, doctor, evaluate, plan, report, show_batch, train
from megalith.train.errors import Problem, TrainError
from megalith.train.inference.conversion import convert
from megalith.train.settings.dialects.lookup import explain, migrate, options_page
from megalith.train.settings.dialects.settings import Settings, load_settings
from megalith.train.settings.run import RunConfig
from megalith.train.storage.data_files import DataFile
from megalith.train.storage.outputs import open_output
from megalith.train.sweeps.record import Sweep
from megalith.train.sweeps.running import sweep

if TYPE_CHECKING:
    from megalith.train.extend.callback import Callback, Run
    from megalith.train.extend.data import Order, Portion, Rows, Samples, TrainingData
    from megalith.train.extend.evaluation import Evaluation, Runner
    from megalith.train.extend.optimizer import Optimizer, TrainedParameter
    from megalith.train.extend.parts import Parts
    from megalith.train.extend.plugin import Plugin
    from megalith.train.extend.simple import SimpleTask
    from megalith.train.extend.spec import Layout, ModelSpec, Prepared, Stages
    from megalith.train.extend.task import Task
    from megalith.train.extend.transform import Site, Transform
    from megalith.train.inference.prediction import Decoding, Predictor
    from megalith.train.model.specs.transformer import TransformerSpec
    from megalith.train.tasks.text import open_tokenizer

__all__ = [
    "Callback",
    "DataFile",
    "Decoding",
    "Evaluation",
    "Layout",
    "ModelSpec",
    "Optimizer",
    "Order",
    "Parts",
    "Plugin",
    "Portion",
    "Predictor",
    "Prepared",
    "Problem",
    "Rows",
    "Run",
    "RunConfig",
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
    "load_settings",
    "migrate",
    "open_output",
    "open_tokenizer",
    "options_page",
    "plan",
    "report",
    "show_batch",
    "sweep",
    "train",
]

# Reading settings should not wait for torch.
_NEEDS_TORCH = {
    "extend.callback": ("Callback", "Run"),
    "extend.data": ("Order", "Portion", "Rows", "Samples", "TrainingData"),
    "extend.evaluation": ("Evaluation", "Runner"),
    "extend.optimizer": ("Optimizer", "TrainedParameter"),
    "extend.parts": ("Parts",),
    "extend.plugin": ("Plugin",),
    "extend.simple": ("SimpleTask",),
    "extend.spec": ("Layout", "ModelSpec", "Prepared", "Stages"),
    "extend.task": ("Task",),
    "extend.transform": ("Site", "Transform"),
    "inference.prediction": ("Decoding", "Predictor"),
    "model.specs.transformer": ("TransformerSpec",),
    "tasks.text": ("open_tokenizer",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NEEDS_TORCH.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
