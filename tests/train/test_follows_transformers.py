import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F

from megalith.train import load_settings
from megalith.train.preflight.job import prepare_job


def test_fifty_steps_follow_gpt2_under_torchs_adamw(run, configs, tmp_path):
    config = prepare_job(load_settings([configs["gpt"]]).config).config.model
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 4, "n_positions": 32, "vocab_size": config.vocab_size}
    torch.manual_seed(0)
    peer = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    peer.save_pretrained(tmp_path / "peer")
    settings = (
        f"init_from={tmp_path}/peer",
        "duration.steps=50",
        "optimizer.lr=3e-3",
        "optimizer.decay_all=1",
        "schedule.kind=constant",
        "schedule.warmup=0",
    )
    samples = prepare_job(load_settings([configs["gpt"], *settings]).config).samples

    optimizer, losses = torch.optim.AdamW(peer.parameters(), lr=3e-3, weight_decay=0.01), []
    for indices in np.arange(50 * 8).reshape(50, 8):
        batch = {name: torch.from_numpy(values) for name, values in samples.batch(indices).items()}
        loss = F.cross_entropy(peer(batch["tokens"]).logits.flatten(0, 1), batch["labels"].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.5
    assert run("gpt", *settings).column("loss") == pytest.approx(losses, abs=1e-4)
