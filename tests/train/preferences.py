"""Tiny models and files of preferences, and transformers' log-probabilities to compare with."""

import random
from unittest.mock import patch

import torch
import transformers

from megalith.train import train
from tests.ranks import on_ranks
from tests.tokenize.test_chat import TURNS, write_folder
from tests.train.labelled import write_lines
from tests.train.runs import CALM_ADAM, Run


def user(text):
    return {"role": "user", "content": text}


def answer(text):
    return {"role": "assistant", "content": text}


def some_pairs(count, seed=0):
    """Some prompts have an earlier turn, and some answers start alike."""
    rng, pairs = random.Random(seed), []
    for number in range(count):
        question, start = rng.choice("abc") * rng.randint(1, 6), "so " * (number % 2)
        prompt = [user("hi"), answer("ho")] * (number % 3 == 0) + [user(question)]
        chosen, rejected = (start + word * rng.randint(1, 3) for word in ("Y", "no"))
        pairs.append({"prompt": prompt, "chosen": [answer(chosen)], "rejected": [answer(rejected)]})
    return pairs


PAIRS, HELD_OUT = some_pairs(10), some_pairs(5, seed=1)


def write_base(folder, template=TURNS, seed=0):
    """A tiny Llama with dropout, in `base`, beside `train.jsonl` and `dev.jsonl`."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=260, max_position_embeddings=80, initializer_range=0.2, attention_dropout=0.1
    )
    transformers.LlamaForCausalLM(config).save_pretrained(write_folder(folder / "base", template))
    write_lines(folder / "train.jsonl", PAIRS)
    write_lines(folder / "dev.jsonl", HELD_OUT)
    return folder


def settings(folder, run_dir, *overrides):
    return [
        *(f"init_from={folder}/base", f"run_dir={run_dir}", f"data.cache_dir={run_dir}-cache"),
        *("data.kind=preference", f"data.train.files={folder}/train.jsonl", "data.shuffle=false"),
        *(f"data.validation.files={folder}/dev.jsonl", "batch.micro_size=2", "batch.global_size=4"),
        *(
            "optimizer.lr=0.01",
            "optimizer.weight_decay=0",
            CALM_ADAM,
            "schedule.kind=constant",
            "schedule.warmup=0",
        ),
        *("precision.dtype=fp32", "hardware.accelerator=cpu", "log.every=1", "log.tensorboard=false"),
        *overrides,
    ]


def tune(folder, run_dir, *overrides):
    with patch("megalith.train.preflight.hardware.launch", on_ranks):
        train(settings(folder, run_dir, *overrides))
    return Run(run_dir)


def answer_log_probs(model, tokenizer, pair):
    """[2, 2]: for each answer, with the token that ends its turn, the summed log-probability and the tokens."""
    start = len(tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"])
    results = []
    for side in ("chosen", "rejected"):
        ids = torch.tensor(tokenizer.apply_chat_template(pair["prompt"] + pair[side])["input_ids"][:-1])
        scores = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[start - 1 :]
        results.append(torch.stack([scores.sum(), torch.tensor(len(scores))]))
    return torch.stack(results)
