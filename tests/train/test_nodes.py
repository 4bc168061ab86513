"""Jobs of two nodes: how they meet, what they must share, and what each does when the other fails."""

import shutil
import signal
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megalith.parallel import ClusterError, PeerError, SavedTensors, join_world
from megalith.parallel.cluster import side_channel
from megalith.train import TrainError, doctor, load_settings, train
from megalith.train.checkpoint import store
from megalith.train.engine import agreement
from megalith.train.engine.rank import run_rank
from megalith.train.preflight.hardware import choose_devices
from megalith.train.preflight.job import prepare_job
from megalith.train.tools.doctor import examination
from tests.nodes import a_task_for_each_gpu, on_two_nodes
from tests.support import megalith
from tests.train.runs import CALM_ADAM, Run, assert_same_run, before_step, contents, layout


def train_impatiently(node, settings, own=((), ())):
    agreement._PATIENCE_SECONDS = 0.2
    return train([*settings, *own[node]])


def messages(outcomes, kind):
    assert all(isinstance(outcome, kind) for outcome in outcomes), outcomes
    return {str(outcome) for outcome in outcomes}


def test_a_task_on_each_node_of_a_container_job_starts_that_nodes_ranks(configs, baseline, tmp_path):
    hybrid = layout("2 sharding=full shard_within_node=true batch.micro_size=2")
    results = on_two_nodes(train_impatiently, [configs["gpt"], f"run_dir={tmp_path}", CALM_ADAM, *hybrid])
    expected = baseline("gpt", CALM_ADAM)
    assert_same_run(Run(tmp_path), expected, 1e-5)
    assert len(list(tmp_path.glob("checkpoints/step=4/*.distcp"))) == 4
    whole = expected.column("parameters_on_rank")[0]
    assert [result["parameters_on_rank"] / whole for result in results] == pytest.approx([0.5, 0.5], abs=0.01)


def train_and_note_host_copies(node, settings):
    copy, log = store._on_host, Path(f"copied-on-{node}")

    def noted(shard):
        with log.open("a") as file:
            print(shard.tensor.nbytes, file=file)
        return copy(shard)

    store._on_host = noted
    train(settings)
    return sum(map(int, log.read_text().split()))


def test_replicas_on_two_nodes_each_copy_half_of_the_state_to_save_it(configs, baseline, tmp_path):
    def as_a_pod(node):
        return {"RANK": str(node), "WORLD_SIZE": "4", "PET_NODE_RANK": str(node), "PET_NNODES": "2"} | {
            "PET_NPROC_PER_NODE": "2"
        }

    settings = [configs["gpt"], "run_dir=run", CALM_ADAM, "batch.micro_size=2"]
    copied = on_two_nodes(train_and_note_host_copies, settings, folders=[tmp_path] * 2, variables=as_a_pod)
    saved, expected = (
        dict(SavedTensors(folder / "checkpoints/step=4"))
        for folder in (tmp_path / "run", baseline("gpt", CALM_ADAM).folder)
    )
    torch.testing.assert_close(saved, expected, atol=1e-5, rtol=0)
    whole = sum(tensor.nbytes for tensor in saved.values())
    assert sum(copied) == whole and copied == pytest.approx([whole / 2] * 2, rel=0.05)
    assert len(list(tmp_path.glob("run/checkpoints/step=4/*.distcp"))) == 4


def test_nodes_that_do_not_share_the_run_folder_stop_before_they_change_it(configs, copy_of, tmp_path):
    paused = copy_of("gpt", "checkpoint.every=1", "checkpoint.keep=-1", "duration.pause_every=3")
    shutil.copytree(paused.folder, tmp_path / "other disk/run")
    before = contents(tmp_path)
    settings = [configs["gpt"], "run_dir=run", "checkpoint.keep=0"]
    outcomes = on_two_nodes(train_impatiently, settings, folders=[tmp_path, tmp_path / "other disk"])
    (message,) = messages(outcomes, TrainError)
    assert "the nodes must share the folder run, but rank 1" in message
    assert contents(tmp_path) == before


def train_and_lose_a_shard(node, settings):
    """As when a node's mount goes away, and its writes land on its own disk."""
    write = torch.distributed.checkpoint.FileSystemWriter.write_data

    def write_elsewhere(writer, *arguments):
        writer.path = Path(writer.path if node == 0 else "local")
        return write(writer, *arguments)

    torch.distributed.checkpoint.FileSystemWriter.write_data = write_elsewhere
    train(settings)


def test_a_checkpoint_without_every_shard_is_not_published(configs, copy_of, tmp_path):
    paused = copy_of("gpt", "checkpoint.every=1", "checkpoint.keep=-1", "duration.pause_every=3")
    (tmp_path / "local").mkdir()
    settings = [configs["gpt"], "run_dir=run", "checkpoint.keep=0"]
    for message in messages(
        on_two_nodes(train_and_lose_a_shard, settings, folders=[tmp_path] * 2), TrainError
    ):
        assert "step 4 was not saved" in message and "what rank 1 wrote is not all there" in message
    assert paused.checkpoints == ["step=1", "step=2", "step=3"]


def resume_from_a_stale_view(node, settings, folder):
    config = load_settings(settings).config
    job = prepare_job(config, damaged=(folder / "checkpoints/step=3",) * node)
    assert job.progress.step == 3 - node
    return run_rank(type(job)(**vars(job) | {"damaged": ()}))["step"]


def test_a_node_that_saw_an_older_checkpoint_resumes_with_the_others(configs, copy_of):
    paused = copy_of("gpt", "checkpoint.every=1", "checkpoint.keep=-1", "duration.pause_every=3")
    settings = [configs["gpt"], f"run_dir={paused.folder}"]
    assert on_two_nodes(resume_from_a_stale_view, settings, paused.folder) == [4, 4]
    assert paused.steps_with("loss") == [1, 2, 3, 4] and not (paused.folder / "run_0").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("precision.dtype=bf16", "precision.dtype is fp32 on rank 0"),
        ("hardware.devices=2", "the number of ranks on a node is 1 on rank 0"),
    ],
)
def test_nodes_with_different_runs_are_refused(configs, tmp_path, change, message):
    settings = [configs["gpt"], f"run_dir={tmp_path}/run", "batch.micro_size=2"]
    (said,) = messages(on_two_nodes(train_impatiently, settings, [(), [change]]), ClusterError)
    assert message in said and not (tmp_path / "run").exists()


def show_gpus(patch, names, capability=(9, 0)):
    cards = [
        SimpleNamespace(name="card", uuid=name, major=capability[0], minor=capability[1]) for name in names
    ]
    patch(torch.cuda, "device_count", lambda: len(cards))
    patch(torch.cuda, "get_device_properties", cards.__getitem__)
    patch(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
    patch(torch.cuda, "set_device", lambda _: None)


def join_with_gpus(node, config_file, gpus):
    show_gpus(setattr, gpus[node])
    backends, init = [], dist.init_process_group
    dist.init_process_group = lambda backend, **options: backends.append(backend) or init("gloo", **options)
    dist.new_group = None  # No further Gloo group may be needed.
    devices = choose_devices(load_settings([config_file, "hardware.accelerator=auto"]).config.hardware)
    with join_world(devices.kind) as world:
        world.barrier = lambda: world.side_channel.gather(None)
        return backends, str(world.device), world.ranks_per_node, world.idle_gpus


@pytest.mark.parametrize(
    ("gpus", "devices", "idle"),
    [(["a", "b"], "00", 0), (["ab", "ab"], "01", 0), (["abc", "abc"], "01", 1), (["ab", "cd"], "01", 2)],
)
def test_each_task_takes_a_gpu_of_its_own_whichever_it_is_shown(configs, gpus, devices, idle):
    outcomes = on_two_nodes(join_with_gpus, configs["gpt"], gpus, variables=a_task_for_each_gpu)
    assert outcomes == [(["nccl"], f"cuda:{index}", 2, idle) for index in devices]


@pytest.mark.parametrize(
    ("gpus", "message"), [(["a", ""], "rank 1 on {} sees no GPU"), (["a", "a"], "would share a GPU on {}")]
)
def test_a_node_without_a_gpu_of_its_own_does_not_join(configs, gpus, message):
    (said,) = messages(on_two_nodes(join_with_gpus, configs["gpt"], gpus), ClusterError)
    assert message.format(socket.gethostname()) in said


def test_gpus_that_cannot_be_used_or_stay_idle_are_named(configs, tmp_path, monkeypatch):
    def refusal():
        result = megalith("train", configs["gpt"], f"run_dir={tmp_path}", "hardware.accelerator=auto")
        assert result.exit_code == 2
        return result.stderr

    with monkeypatch.context() as patch:
        patch.setenv("SLURM_GPUS_ON_NODE", "8")
        assert "Slurm gave this node GPUs, but torch sees none" in refusal()
        show_gpus(patch.setattr, "a", (7, 0))
        assert "no kernels for the card (compute capability 7.0)" in refusal()
        hardware = load_settings([configs["gpt"], "hardware.accelerator=gpu"]).config.hardware
        for capability in ((8, 6), (9, 0), (12, 1), (13, 0)):
            show_gpus(patch.setattr, "ab", capability)
            assert choose_devices(hardware).ranks == 2
    monkeypatch.setattr("megalith.parallel.cluster.rendezvous.call_roll", lambda *_: (1, 7))
    assert (
        "7 of the 8 GPUs that this job sees stay idle"
        in megalith("train", configs["gpt"], f"run_dir={tmp_path}").stderr
    )


def fail_while_the_other_is_stuck(node, settings, number):
    """A sleep stands for NCCL, which does not notice a dead peer."""
    side_channel.GRACE_SECONDS = 0.2

    def fail():
        if number:
            signal.raise_signal(number)
        raise TrainError("a bad sample")

    with before_step(2, fail if node else lambda: time.sleep(600)):
        train(settings)


@pytest.mark.parametrize("number", [None, signal.SIGKILL])
def test_a_failed_node_ends_one_that_waits_for_it(configs, tmp_path, number):
    settings = [configs["gpt"], f"run_dir={tmp_path}"]
    waiting, failed = on_two_nodes(fail_while_the_other_is_stuck, settings, number)
    assert isinstance(waiting, PeerError) and "rank 0 gave up on another" in str(waiting)
    assert ("rank 1 was killed" if number else "a bad sample") in str(failed)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (
            dist.DistBackendError("NCCL error in: NCCLUtils.cpp:94, unhandled system error"),
            "NCCL_SOCKET_IFNAME",
        ),
        (
            RuntimeError("Gloo connectFullMesh failed with Connection refused, remote=[127.0.1.1]:5"),
            "GLOO_SOCKET_IFNAME",
        ),
    ],
)
def test_a_back_ends_failure_gets_a_message(configs, tmp_path, monkeypatch, error, advice):
    def fail():
        raise error

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with before_step(1, fail):
        result = megalith("train", configs["gpt"], f"run_dir={tmp_path}")
    assert result.exit_code == 2 and advice in result.stderr and str(error) in result.stderr


def examine_with_a_slow_node(node, folder, slow):
    agreement._PATIENCE_SECONDS, examination._PRODUCT_SECONDS = 0.2, 0
    seconds = examination._seconds
    # No real time decides the outcome.
    examination._seconds = lambda *arguments: 0 * seconds(*arguments) + (3 if node == slow else 1)
    return doctor(folder, devices=2)


def test_the_doctor_names_a_slow_node_and_a_folder_that_is_not_shared(tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    first, second = on_two_nodes(examine_with_a_slow_node, "runs/new", 1, folders=folders)
    assert (first.is_mine_to_show, second.is_mine_to_show, first.failures) == (True, False, second.failures)
    beginnings = ["the nodes must share", "rank 2 on", "rank 3 on", "the links within"]
    assert [*map(str.startswith, first.failures, beginnings)] == [True] * 4 == [True] * len(first.failures)
    assert "at 33% of the median" in first.text and "All-reduce over its node" in first.text
    assert not list(tmp_path.glob("*/*"))


def test_the_doctor_passes_a_sound_machine_and_names_a_node_that_never_comes(tmp_path, monkeypatch):
    monkeypatch.setattr(examination, "_PRODUCT_SECONDS", 0)
    result = megalith("doctor", tmp_path)
    assert result.exit_code == 0 and result.stdout.endswith("No failures.\n")
    assert all(
        text in result.stdout for text in (torch.__version__, "These work: flash, math", "can write to")
    )

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda query, *_: query)
    assert "an attention kernel gives wrong values" in megalith("doctor").stdout
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name, value in {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}.items():
        monkeypatch.setenv(name, value)
    result = megalith("doctor", "--nodes", 2, "--timeout", 1)
    assert result.exit_code == 2 and f"The 2 nodes did not meet at 127.0.0.1:{port}" in result.stdout
