"""Hands `make bench`'s arguments to the benchmark that has the first workload among them.

python benchmarks/run.py [WORKLOAD...] [OPTION...]
"""

import os
import sys
from pathlib import Path

# Any other name is one of training/workloads.py. Each script, and whether it takes its workloads' names.
SCRIPTS = {
    **dict.fromkeys(("banking77", "test-classifier", "test-qa"), ("finetuning/heads.py", True)),
    **dict.fromkeys(("arc", "answers", "one-answer"), ("language_model.py", True)),
    **dict.fromkeys(
        ("contrastive", "contrastive-short", "contrastive-dropout", "encode", "encode-short"),
        ("embeddings.py", True),
    ),
    "dpo": ("preference.py", True),
    "half-weights": ("half_weights.py", False),
    "lora": ("finetuning/lora.py", False),
    "modernbert": ("modernbert.py", True),
    "time-to-loss": ("time_to_loss.py", False),
}

if __name__ == "__main__":
    arguments = sys.argv[1:]
    name = next((word for word in arguments if word in SCRIPTS), None)
    script, takes_names = SCRIPTS.get(name, ("training/run.py", True))
    if not takes_names:
        arguments.remove(name)
    os.execv(sys.executable, [sys.executable, str(Path(__file__).parent / script), *arguments])
