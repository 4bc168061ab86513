"""The built-in transforms, and the one place that orders them."""

from collections.abc import Sequence

from megalith.train.config.run import RunConfig
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.transform import Transform
from megalith.train.model.transforms.apex import ApexNorms
from megalith.train.model.transforms.compiling import Compile
from megalith.train.model.transforms.fp8 import Fp8
from megalith.train.model.transforms.precision import Precision
from megalith.train.model.transforms.recompute import Recompute


def in_order(config: RunConfig, spec: ModelSpec, own: Sequence[Transform]) -> list[Transform]:
    """Returns the run's transforms, with the spec's `own`, in the order in which they are applied.

    Modules are replaced before anything hooks them. Recomputation wraps a forward before the model is split, and the
    compiler takes it afterwards, so that it sees recomputation and tensor parallelism but no data-parallel hooks.
    """
    hardware, memory = config.hardware, config.memory
    return [
        *[ApexNorms()] * (hardware.kernels == "apex"),
        *own,
        *[Fp8()] * config.precision.fp8,
        Precision(config.precision, spec.needs_autocast),
        *[Recompute(memory)] * (memory.recompute != "none" or memory.offload),
        *[Compile(hardware.compile_backend)] * bool(hardware.compile),
    ]
