"""What `make gpu-check` rests on: the runner of its cases, ranks that share a GPU, and an offline host's wheels."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from benchmarks.isolated import Case, run_cases
from benchmarks.wheel_needs import ROOT, Requirement, allows, choose_wheels, newest_here
from megalith.parallel import join_world
from tests.gpu.ranks import on_hosts
from tests.gpu.smoke_cases import CASES, obstacle

HANG = "import signal, time; signal.signal(signal.SIGUSR1, signal.SIG_IGN); time.sleep(60)"


def python(name, code, **options):
    return Case(name, [sys.executable, "-S", "-c", code], **options)


def test_the_runner_goes_on_past_a_failure_a_crash_and_a_hang(tmp_path):
    cases = [
        python("fails", "raise ValueError('the loss is off')"),
        python("crashes", "import os; os.kill(os.getpid(), 9)"),
        python("hangs", HANG, limit=0.3),
        python("passes", "pass"),
    ]
    results = run_cases(cases, 1, time.monotonic() + 50, tmp_path, os.environ)
    assert [(result.name, result.outcome, result.reason) for result in results] == [
        ("fails", "failed", "ValueError: the loss is off"),
        ("crashes", "failed", f"crashed: {signal.strsignal(9)}"),
        ("hangs", "timed out", "it may take 0.3 s"),
        ("passes", "passed", ""),
    ]


def test_the_deadline_ends_the_running_cases_and_starts_no_other(tmp_path):
    cases, began = [python(name, HANG) for name in "abc"], time.monotonic()
    results = run_cases(cases, 2, began + 0.5, tmp_path, os.environ)
    assert {r.name: r.outcome for r in results} == {"a": "timed out", "b": "timed out", "c": "not run"}
    assert time.monotonic() - began < 10


@pytest.mark.slow
def test_the_speed_part_runs_at_toy_size(tmp_path):
    workloads = ["bert4", "lora", "gpt1300d0", "gpt1300d0-fp8"]
    command = [
        sys.executable,
        "benchmarks/gpu_check.py",
        "speed",
        "--output",
        tmp_path,
        "--workloads",
        *workloads,
    ]
    subprocess.run(command, env=os.environ | {"MEGALITH_TEST_DEVICE": "cpu"}, cwd=ROOT, check=True)
    report = json.loads((tmp_path / "speed.json").read_text())
    assert [row["workload"] for row in report["workloads"]] == workloads
    assert all(row["ratio"] > 0 and row["busy"] > 0 for row in report["workloads"])
    assert len(report["trainers"]) == 7, "bf16 and FP8 share one peer"


def join_on_one_card():
    """Gloo stands in for NCCL, whose own test for a shared card is of the host's id and the card's."""
    torch.cuda.device_count, torch.cuda.set_device = lambda: 1, lambda _: None
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid="the only one")
    join = dist.init_process_group
    dist.init_process_group = lambda _, **options: join("gloo", **options)
    with join_world("cuda") as world:
        world.barrier = lambda: world.side_channel.gather(None)
        return str(world.device), world.idle_gpus, world.everyone.gather(os.environ["NCCL_HOSTID"])


def test_one_gpu_serves_every_case_with_several_ranks():
    assert on_hosts(join_on_one_card, 2) == [("cuda:0", 0, ["host0", "host1"])] * 2
    assert not any(obstacle(name, [(9, 0)], has_apex=True) for name in CASES)


def test_wheels_stand_in_only_for_what_the_host_lacks_or_has_too_old(tmp_path):
    wheels = {
        "absent-1": ["good", "old>=2", "unheard-of", "other; python_version < '3.12'", "other; extra == 'x'"],
        **dict.fromkeys(("good-9", "old-2", "other-1"), ()),
    }
    for stem, needs in wheels.items():
        with zipfile.ZipFile(tmp_path / f"{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "".join(f"Requires-Dist: {n}\n" for n in needs))
    host = {"good": "1", "old": "1", "torch": "2.11.0+cu130"}
    chosen, lacking = choose_wheels(
        map(Requirement, ["old", "torch>=2.11", "absent"]),
        lambda need: allows(need, host.get(need.name)),
        partial(newest_here, tmp_path),
        {"python_version": "3.12"},
    )
    assert [wheel.name.removesuffix("-py3-none-any.whl") for wheel in chosen] == ["absent-1", "old-2"]
    assert list(map(str, lacking)) == ["unheard-of"]
