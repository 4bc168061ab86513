"""The built-in optimizers, by their `optimizer.kind` and `hardware.kernels`."""

from megalith.train.interfaces.optimizer import Optimizer
from megalith.train.optim.adafactor import Adafactor
from megalith.train.optim.adamw import AdamW
from megalith.train.optim.apex import ApexAdamW
from megalith.train.optim.lamb import Lamb
from megalith.train.optim.muon import Muon

OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "muon": Muon, "lamb": Lamb, "adafactor": Adafactor}
APEX_OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": ApexAdamW}
