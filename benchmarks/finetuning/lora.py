"""LoRA on SmolLM2-135M and dolly, beside transformers with peft: real tokens a second, and peak memory.

python benchmarks/finetuning/lora.py [--data FILE] [--json FILE]

Both sides take the same batches. "transformers-sorted" regroups the rows by length, which saves most of its padding.
Without the published model or the data, it takes random weights of that shape and random texts of those lengths.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).parents[1]))
from side_by_side import peak_bytes
from smollm2 import MODEL, random_text, write_stand_in

SIDES = ("megalith", "transformers", "transformers-sorted")
ON_GPU = torch.cuda.is_available()
RANK, ALPHA, RATE, MAX_LENGTH = 8, 16, 3e-4, 512


def now() -> tuple[float, float]:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter(), time.process_time()


def ours(model: str, folder: Path, options: argparse.Namespace) -> tuple[list[Any], list[float]]:
    """The clocks after each step, and its loss."""
    from megalith.train import Callback, train

    clocks, losses = [], []

    class Clock(Callback):
        def on_step(self, run: Any, row: dict[str, Any]) -> None:
            clocks.append(now())
            losses.append(row["loss"])

    settings = [
        *(
            f"init_from={model}",
            "data.kind=chat",
            f"data.train.files={folder / 'rows.jsonl'}",
            "data.shuffle=false",
        ),
        *(f"lora.rank={RANK}", f"lora.alpha={ALPHA}", f"optimizer.lr={RATE}", "schedule.kind=constant"),
        *("schedule.warmup=0", f"batch.micro_size={options.batch}", f"precision.dtype={options.dtype}"),
        *("hardware.devices=1", "hardware.compile=false", "log.progress=false", f"run_dir={folder / 'run'}"),
    ]
    train([*settings, *options.set], callbacks=[Clock()])
    return clocks, losses


def peer(model: str, folder: Path, options: argparse.Namespace) -> tuple[list[Any], list[float]]:
    """A plain loop with SDPA and fused AdamW, on ready-made batches that are each padded to their longest row."""
    import peft
    import transformers

    device, size = "cuda" if ON_GPU else "cpu", options.batch
    dtype = torch.bfloat16 if options.dtype == "bf16" else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="sdpa")
    lora = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    network = peft.get_peft_model(base, lora).to(device).train()
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATE, fused=True)
    rows = json.loads((folder / "ids.json").read_text())
    if options.side.endswith("sorted"):
        rows[size * options.warm_up :] = sorted(rows[size * options.warm_up :], key=lambda row: len(row[0]))
    batches = []
    for first in range(0, len(rows), size):
        ids, starts = zip(*rows[first : first + size], strict=True)
        tokens = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, ids)], True, -100)
        labels = tokens.where(torch.arange(tokens.shape[1]) >= torch.tensor(starts)[:, None], -100)
        batches.append((tokens.clamp(min=0).to(device), labels.to(device)))
    clocks, losses = [], []
    for tokens, labels in batches:
        # Padding is on the right, where causal attention never looks, and no mask is faster.
        with torch.autocast(device, torch.bfloat16, enabled=options.dtype == "bf16"):
            loss = network(input_ids=tokens, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        clocks.append(now())
    return clocks, losses


def random_inputs(folder: Path) -> tuple[str, Any]:
    write_stand_in(folder / "model")
    rng = random.Random(0)
    return str(folder / "model"), (
        {"prompt": random_text(rng, 60, 3.6), "response": random_text(rng, 1, 3.7)} for _ in itertools.count()
    )


def write_inputs(folder: Path, options: argparse.Namespace) -> tuple[str, int]:
    """Returns the model, and the real tokens of the timed steps. Rows that would be cut are left out."""
    from transformers import AutoTokenizer

    from megalith.models import ModelError, read_config

    try:
        rows: Any = itertools.cycle(map(json.loads, options.data.read_text(encoding="utf-8").splitlines()))
        model = MODEL
        read_config(model)
    except (OSError, ModelError):
        model, rows = random_inputs(folder)
    tokenizer, kept, encoded = AutoTokenizer.from_pretrained(model), [], []
    while len(kept) < options.batch * (options.warm_up + options.steps):
        row = next(rows)
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["response"]}]
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        if len(ids) <= MAX_LENGTH:
            kept.append(row)
            encoded.append((ids[: ids.index(tokenizer.eos_token_id, start) + 1], start))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
    (folder / "ids.json").write_text(json.dumps(encoded))
    return model, sum(len(ids) for ids, _ in encoded[options.batch * options.warm_up :])


def measure(options: argparse.Namespace) -> list[dict[str, Any]]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model, tokens = write_inputs(Path(folder), options)
        for side in options.only or SIDES:
            command = [sys.executable, *sys.argv, "--side", side, "--inputs", model, folder]
            done = subprocess.run(command, capture_output=True, text=True)
            row = {"workload": "lora", "side": side, "inputs": "real" if model == MODEL else "random"}
            if done.returncode:
                rows.append(row | {"error": done.stderr[-2000:]})
                continue
            clocks, losses, peak = json.loads(done.stdout.splitlines()[-1])
            wall, cpu = (
                end - start for start, end in zip(clocks[options.warm_up - 1], clocks[-1], strict=True)
            )
            speeds = {"real_tokens_per_second": tokens / wall, "real_tokens_per_cpu_second": tokens / cpu}
            rows.append(
                row | speeds | {"peak_gb": peak / 1e9, "first_loss": losses[0], "last_loss": losses[-1]}
            )
    own = next((row for row in rows if row["side"] == "megalith" and "error" not in row), None)
    for row in rows:
        if own and row is not own and "error" not in row:
            row["ratio"] = own["real_tokens_per_second"] / row["real_tokens_per_second"]
            row["memory_ratio"] = own["peak_gb"] / row["peak_gb"]
            row |= {"target": 1.5, "memory_target": 0.6} if row["side"] == "transformers" else {}
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    data = Path(__file__).resolve().parents[3] / "shared/data/dolly/dolly_hhrlhf_train_small.jsonl"
    parser.add_argument("--data", type=Path, default=data, help="JSON Lines with prompt and response")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of our training"
    )
    parser.add_argument("--only", action="append", choices=SIDES, help="time only these")
    parser.add_argument("--batch", type=int, default=32 if ON_GPU else 8)
    parser.add_argument("--steps", type=int, default=40 if ON_GPU else 8, help="those that are timed")
    parser.add_argument("--warm-up", type=int, choices=range(1, 100), metavar="N", default=5 if ON_GPU else 1)
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="bf16" if ON_GPU else "fp32")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--inputs", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        run = ours if options.side == "megalith" else peer
        print(json.dumps([*run(options.inputs[0], Path(options.inputs[1]), options), peak_bytes()]))
        return

    rows = measure(options)
    hardware = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} CPU cores"
    print(title := f"{hardware}, {options.dtype}, torch {torch.__version__}, batches of {options.batch}")
    for row in rows:
        print(", ".join(f"{k} {v:,.3f}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items()))
    print("The ratios are Megalith's speed and peak memory over that side's.")
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps({"setting": title, "results": rows}, indent=1) + "\n")
    sys.exit(any("error" in row for row in rows if row["side"] == "megalith"))


if __name__ == "__main__":
    main()
