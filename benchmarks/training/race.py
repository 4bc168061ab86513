"""Times one trainer on one workload for gpu_speed.py, which starts many such processes at once on one GPU.

All of them first compile together, on a model of few layers. They then take turns to time the whole model.
Usage: python benchmarks/training/race.py FOLDER WORKLOAD TRAINER [--toy]
"""

import argparse
import faulthandler
import fcntl
import gc
import io
import itertools
import json
import os
import re
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from workloads import COMPILED_PEER, GPU_WORKLOADS, MORE_GPU_WORKLOADS, Workload

# After this, the timing begins even if some process is still compiling.
WARM_UP_SECONDS = 170


class Finished(Exception):
    """Ends a run that has taken all the steps that were wanted of it."""


class Stopwatch:
    """Is called before each step. It lets some steps pass, times some more, and profiles the last ones.

    Short steps are timed in three rounds, and the best counts, since a round may include recording a CUDA graph.
    """

    def __init__(self, steps: int, device: str) -> None:
        is_short = steps >= 10
        self._steps, self._device, self._taken = steps, device, 0
        self._profiled = steps if is_short else 1
        self._marks = [max(steps, 3) + steps * number for number in range(4 if is_short else 2)]
        self._times: list[float] = []
        self.result: dict[str, Any] = {}

    def __call__(self) -> None:
        import torch

        taken, self._taken = self._taken, self._taken + 1
        if taken not in (*self._marks, self._marks[-1] + self._profiled):
            return
        torch.get_device_module(self._device).synchronize()
        if taken in self._marks:
            self._times.append(time.perf_counter())
        if taken == self._marks[-1]:
            activity = getattr(torch.profiler.ProfilerActivity, self._device.upper())
            self._profile = torch.profiler.profile(activities=[activity])
            self._profile.start()
        elif taken > self._marks[-1]:
            self._profile.stop()
            self._summarise()
            raise Finished

    def _summarise(self) -> None:
        import torch

        events = [
            event
            for event in self._profile.profiler.kineto_results.events()
            if event.device_type().name == self._device.upper() and not event.is_user_annotation()
        ]
        by_name: Counter[str] = Counter()
        for event in events:
            by_name[event.name()[:120]] += event.duration_ns() / 1e6 / self._profiled
        busy_ns = covered([(event.start_ns(), event.start_ns() + event.duration_ns()) for event in events])
        self.result = {
            "step_ms": min(b - a for a, b in itertools.pairwise(self._times)) * 1e3 / self._steps,
            "busy_ms": busy_ns / 1e6 / self._profiled,
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if self._device == "cuda" else None,
            "kernels": len(events) / self._profiled,
            "slowest_kernels_ms": dict(by_name.most_common(20)),
        }


def covered(intervals: list[tuple[int, int]]) -> int:
    """Returns the length of the intervals' union, so that kernels which overlap count once."""
    total, reached = 0, 0
    for start, end in sorted(intervals):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def ours(workload: Workload, folder: Path, device: str) -> Callable[[Callable[[], None]], None]:
    """Writes the inputs, and returns a function that runs the real trainer, with a call before each step."""
    from inputs import write_settings

    from megalith.train import Callback, train

    settings = [write_settings(workload, folder), f"run_dir={folder / 'run'}", *workload.settings]
    settings += [
        "precision.dtype=bf16",
        "duration.steps=200",
        "log.every=10",
        "log.timers=false",
        "log.progress=false",
    ]
    settings += ["hardware.devices=1", f"hardware.accelerator={'gpu' if device == 'cuda' else 'cpu'}"]

    def run(before_step: Callable[[], None]) -> None:
        class Hook(Callback):
            is_passive = True  # Otherwise the host would wait for each step's results.

            def before_step(self, run: Any) -> None:
                before_step()

        train(settings, callbacks=[Hook()])

    return run


def peer(
    workload: Workload, folder: Path, device: str, compiles: bool
) -> Callable[[Callable[[], None]], None]:
    """Does the same for transformers, on the batches that our trainer takes."""
    import torch
    from inputs import CLASSES, COLUMNS, model_config, trainers_batches, write_settings
    from peers import compiled_by_block, own_loss, training_step, transformers_model

    # The batches do not depend on the depth, and a shallow model is written sooner.
    steps = trainers_batches(workload, write_settings(workload.with_layers(2), folder))
    config, lengths_vary = model_config(workload), workload.data in ("pairs", *COLUMNS)
    steps = [[{key: ids.to(device) for key, ids in batch.items()} for batch in step] for step in steps]
    torch.backends.cuda.enable_cudnn_sdp(not lengths_vary)  # It would plan each new shape anew.

    def run(before_step: Callable[[], None]) -> None:
        with torch.device(device):
            model = transformers_model(config, CLASSES * (workload.data == "classification"))
        if rank := dict(setting.split("=") for setting in workload.settings).get("lora.rank"):
            import peft

            adapters = peft.LoraConfig(r=int(rank), target_modules="all-linear")
            model = peft.get_peft_model(model.bfloat16(), adapters).get_base_model()
        loss = (
            compiled_by_block(model, config.family, lengths_vary)
            if compiles
            else own_loss(model, config.family)
        )
        step = training_step(model, loss, "bf16")
        for micro_batches in itertools.cycle(steps):
            before_step()
            step(micro_batches)

    return run


def run_to_its_end(run: Callable[[Callable[[], None]], None], before_step: Callable[[], None]) -> None:
    try:
        run(before_step)
    except Exception as error:
        if not isinstance(error, Finished) and not isinstance(error.__cause__, Finished):
            raise


def warm_up(run: Callable[[Callable[[], None]], None], steps: int) -> bool:
    """Takes some steps, so that the compiler's work is done. Returns whether they succeeded."""
    taken = itertools.count()

    def before_step() -> None:
        if next(taken) == steps:
            raise Finished

    try:
        run_to_its_end(run, before_step)
    except Exception:  # The shared card may be full. Any other error comes again in the timed run.
        traceback.print_exc()
        return False
    return True


def free_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def locked(path: Path, mode: int = fcntl.LOCK_EX) -> IO[str]:
    """Waits for a file's lock. Closing the file frees it, and so does the end of the process."""
    file = path.open("a")
    fcntl.flock(file, mode)
    return file


def wait_until_free(path: Path, deadline: float) -> None:
    while time.monotonic() < deadline:
        try:
            return locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB).close()
        except BlockingIOError:
            time.sleep(0.2)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "workload", "trainer"):
        parser.add_argument(name)
    parser.add_argument("--toy", action="store_true")
    options, began = parser.parse_args(), time.monotonic()
    shared, device = Path(options.folder), "cpu" if options.toy else "cuda"
    warming = locked(shared / "warming.lock", fcntl.LOCK_SH)
    faulthandler.register(signal.SIGUSR1)
    (workload,) = (one for one in (*GPU_WORKLOADS, *MORE_GPU_WORKLOADS) if one.name == options.workload)
    # An epoch is then one round of steps, so every round meets the same batches.
    workload = replace(workload.as_toy() if options.toy else workload, warmup=0)
    own = shared / f"{workload.name}.{options.trainer}"
    own.mkdir()

    def prepare(workload: Workload, name: str) -> Callable[[Callable[[], None]], None]:
        if options.trainer == "megalith":
            return ours(workload, own / name, device)
        return peer(workload, own / name, device, options.trainer == COMPILED_PEER)

    if options.trainer == COMPILED_PEER or "hardware.compile=true" in workload.settings or options.toy:
        # A pattern of local and global layers needs a few more layers to show every kind.
        shallow = workload.with_layers(4 if "window_pattern" in workload.model else 2)
        steps = 1 if workload.is_large else 4
        if not warm_up(prepare(shallow, "shallow"), steps):
            free_memory()
            with locked(shared / "retrying.lock"):
                warm_up(prepare(shallow, "again"), steps)
        free_memory()
    run, warm_up_seconds = prepare(workload, "whole"), time.monotonic() - began
    warming.close()
    wait_until_free(shared / "warming.lock", began + WARM_UP_SECONDS)

    import torch

    # A small model is built while another is timed. A large one would not fit beside it.
    building = locked(shared / "building.lock")
    turn = locked(shared / "timing.lock") if workload.is_large else None
    stopwatch = Stopwatch(workload.steps, device)

    def before_step() -> None:
        nonlocal turn
        if turn is None:
            turn = locked(shared / "timing.lock")
        if not workload.is_large:
            building.close()
        stopwatch()

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    messages = io.StringIO()
    try:
        with redirect_stderr(messages):
            run_to_its_end(run, before_step)
    finally:
        sys.stderr.write(messages.getvalue())
    warnings = re.findall(
        r"(?m)^(?:Warning:|A CUDA graph|FlashAttention|The model is not compiled).*", messages.getvalue()
    )
    notes = {"warm_up_seconds": warm_up_seconds, "warnings": warnings}
    own.with_name(f"{own.name}.json").write_text(json.dumps(stopwatch.result | notes))
    sys.stderr.flush()
    os._exit(0)  # Frees the card and the locks at once.


if __name__ == "__main__":
    main()
