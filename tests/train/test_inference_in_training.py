"""What an evaluation asks of the model beyond its losses, where a GPU would differ from the CPU that runs this."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from megalith.train.engine.engine import Engine
from megalith.train.engine.evaluation import Evaluator
from megalith.train.model.moving import move_to
from tests.train.probes import probe

PROMPTS = [[5, 6, 7], [8], [9, 10]]  # Two ranks that took turns would have unequal work.


def decode_with_other_logits_on_rank_1(job, world):
    """Rank 1 stands for a GPU whose rounding makes another token the likeliest: there, it is the end."""
    engine = Engine(job, world)
    if world.rank:
        engine.model.module.token_head.register_forward_hook(
            lambda _, __, logits: logits.index_fill(1, torch.tensor([0]), 1e4)
        )
    return Evaluator(job, engine, world).generate(PROMPTS, eos_id=0, max_new_tokens=4, batch_size=2)


@pytest.mark.parametrize("text", ["2 expert=2", "2 sharding=full"])
def test_ranks_whose_blocks_communicate_decode_the_same_tokens(configs, text):
    alone, split = (
        probe(decode_with_other_logits_on_rank_1, configs["moe"], layout, "model.tie_embeddings=false")
        for layout in ("1", text)
    )
    assert split == alone * 2
    assert all(alone[0]), "rank 0 must want to go on where rank 1 would stop"


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    batch = {"words": pack_sequence([torch.ones(2)]), "more": SimpleNamespace(x=torch.ones(1), size=1)}
    moved = move_to(torch.device("meta"), batch)
    assert moved["words"].data.is_meta and moved["words"].batch_sizes.is_cpu
    assert moved["more"].x.is_meta and moved["more"].size == 1 and batch["more"].x.is_cpu
