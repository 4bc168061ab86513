"""Tunes SmolLM2-135M-Instruct by DPO with LoRA for two epochs, beside TRL's DPOTrainer.

The size is the number of pairs. Every side loads the model, computes the reference's log-probabilities once, trains
rank-8 updates of all the blocks' matrices on eight pairs a step, and saves the result. None starts with a cache.
"""

import json
from pathlib import Path

from side_by_side import Workload, call, command, device, main

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, EPOCHS, RATE, RANK = 8, 2, 5e-5, 8


def sides(folder, options):
    """Writes the first pairs of the preference set as messages, and returns the sides."""
    from huggingface_hub import snapshot_download

    model = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    rows = json.loads((options.data / "preferences" / "instruction-data-with-preference.json").read_text())
    pairs = [
        {"prompt": [{"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()}]}
        | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
        for row in rows
        if row["chosen"] != row["rejected"]
    ]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs[: options.size]))

    def words(name):
        settings = {
            "init_from": model,
            "run_dir": folder / name,
            "data.kind": "preference",
            "data.train.files": folder / "pairs.jsonl",
            "data.cache_dir": folder / f"{name}-cache",
            "lora.rank": RANK,
            "batch.micro_size": BATCH,
            "duration.epochs": EPOCHS,
            "optimizer.lr": RATE,
            "precision.dtype": options.dtype,
            "hardware.devices": 1,
        }
        return [f"{key}={value}" for key, value in settings.items()]

    return {
        "megalith": command("train", *words("command")),
        "megalith-python": call(train_from_python, words("python")),
        "trl": call(train_in_trl, model, folder, options.dtype),
    }


def train_from_python(words):
    from megalith.train import train

    train(words)


def train_in_trl(model, folder, dtype):
    """Uses TRL's fastest settings: a reference that is computed once, and no recomputation."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    settings = DPOConfig(
        f"{folder}/trl",
        model_init_kwargs={"dtype": torch.bfloat16 if dtype == "bf16" else torch.float32},
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        learning_rate=RATE,
        precompute_ref_log_probs=True,
        gradient_checkpointing=False,
        bf16=dtype == "bf16",
        use_cpu=device() == "cpu",
        report_to=[],
    )
    rows = [json.loads(line) for line in Path(folder, "pairs.jsonl").read_text().splitlines()]
    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    DPOTrainer(model, args=settings, train_dataset=Dataset.from_list(rows), peft_config=lora).train()


if __name__ == "__main__":
    main(__doc__, {"dpo": Workload(sides, size=256, target=2, memory_target=0.5)})
