"""Runs a job's ranks on a GPU each, or all on one GPU where there are too few.

NCCL refuses two ranks on one card only within a host, and NCCL_HOSTID tells it which host a rank is on. So each rank
poses as a host of its own, and NCCL joins them by sockets on the loopback interface. Values, streams, ordering and
hangs are real. Speed is not, since the ranks take turns on the card. On a CPU, the same ranks use Gloo.

The server that ranks fork from imports this module, which must therefore not start CUDA.
"""

import os
import signal

import torch

from megalith.parallel import launch
from megalith.train import train
from tests.gpu.smoke_cases import ON_CPU
from tests.nodes import a_task_for_each_gpu
from tests.train.runs import before_step


def must_share(ranks):
    """Whether this machine has too few GPUs to give each rank its own."""
    return ranks > 1 and (ON_CPU or torch.cuda.device_count() < ranks)


def as_a_host(rank):
    """The variables that make a rank the only one on its host."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "NCCL_HOSTID": f"host{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MAX_NCHANNELS": "2",  # Each has buffers on the one card.
        "NCCL_DEBUG": "WARN",
    }


def on_hosts(function, ranks, *arguments):
    """Like `launch`, but each rank poses as a host."""
    return launch(_pose_and_call, ranks, function, arguments)


def _pose_and_call(function, arguments):
    os.environ.update(as_a_host(os.environ["RANK"]))
    return function(*arguments)


def train_on(ranks, settings):
    if must_share(ranks):
        return on_hosts(train, ranks, [*settings, "hardware.devices=1", f"hardware.nodes={ranks}"])[0]
    return train([*settings, f"hardware.devices={ranks}"])


def with_one_visible_gpu(task):
    """The variables of one of two tasks that a scheduler has started, and has shown one GPU each."""
    if must_share(2):
        return as_a_host(task) | {"WORLD_SIZE": "2"}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    return a_task_for_each_gpu(task) | {"CUDA_VISIBLE_DEVICES": visible[task]}


def train_as_a_task(task, settings, is_lost):
    """With `is_lost`, the second task dies before its second step."""
    with before_step(2 if task and is_lost else None, lambda: signal.raise_signal(signal.SIGKILL)):
        return train(settings)["step"]
