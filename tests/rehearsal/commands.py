"""Whole commands on one fake GPU: `train` with its validation, checkpoint and export, then `test` and `predict`."""

import json
from unittest.mock import patch

import torch

from tests.rehearsal.cases import ON_ONE_GPU
from tests.rehearsal.fake_gpu import FakeGpu
from tests.support import megalith
from tests.train.labelled import WORDS, write_lines, write_sets


def write_files(folder):
    """Writes a few pairs, chats, texts and questions, and the labelled sets of each head."""
    texts = [" ".join(WORDS[:length]) for length in (2, 3, 5, 4)]
    write_lines(folder / "pairs.jsonl", [{"source": text, "target": WORDS[0]} for text in texts])
    write_lines(folder / "chats.jsonl", [{"prompt": text, "response": WORDS[0]} for text in texts])
    write_lines(folder / "texts.jsonl", [{"text": text} for text in texts])
    choices = [{"question": text, "choices": [WORDS[0], texts[0]], "answer": 0} for text in texts]
    write_lines(folder / "choices.jsonl", choices)
    write_sets(folder)


def rehearse_commands(case, folder, corpus):
    """Returns, for each command, the operators that it ran on the GPU, and the names that the run logged."""
    folder.mkdir()
    write_files(folder)
    lines = [f"train {ON_ONE_GPU} {case.settings} run_dir={{folder}}/run"]
    lines += [line.replace(" ", " {folder}/run ", 1) for line in case.then]
    seen = []
    for line in lines:
        words = [word.format(folder=folder, corpus=corpus) for word in line.split()]
        with FakeGpu() as gpu, patch.object(torch.cuda, "is_available", lambda: True):
            result = megalith(*words)
        assert result.exit_code == 0, f"{words[0]}: {result.stderr}"
        assert "Warning: the fast" not in result.stderr and "CUDA graph" not in result.stderr, result.stderr
        seen.append([name for name, _ in gpu.calls])
    rows = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return {"commands": seen, "logged": sorted({name for row in rows for name in row})}
