import pytest
import torch

from megalith.models import ModelError, generate
from tests.models import tiny

PROMPTS = [[5, 9, 2, 7, 7, 1], [3], [8, 20, 4], [11, 12]]
GENERATORS = [family for family in tiny.FAMILIES if "bert" not in family]


@torch.no_grad()
def next_logits(model, prompt, new=()):
    if model.config.family == "t5":
        return model.logits(torch.tensor([prompt]), torch.tensor([[model.config.decoder_start_id, *new]]))[
            0, -1
        ]
    return model.logits(torch.tensor([[*prompt, *new]]))[0, -1]


@pytest.mark.parametrize("family", GENERATORS)
def test_greedy_equals_recomputing_each_prompt_alone(family):
    model = tiny.model(family, hidden_dropout=0.5).eval()
    unending = []
    for prompt in PROMPTS:
        unending.append(new := [])
        for _ in range(6):
            new.append(int(next_logits(model, prompt, new).argmax()))
    eos = unending[0][2]
    expected = [new[: new.index(eos)] if eos in new else new for new in unending]
    assert generate(model.train(), PROMPTS, eos_id=None, max_new_tokens=6) == unending
    assert generate(model, PROMPTS, eos_id=eos, max_new_tokens=6) == expected
    assert model.training


@pytest.mark.parametrize("family", ["llama", "expert_choice", "t5"])
@pytest.mark.parametrize("options", [{"beams": 3}, {"temperature": 1.5}])
def test_results_do_not_depend_on_batch_mates(family, options):
    model = tiny.model(family, max_positions=8)

    def decode(*batches):
        settings = {
            "eos_id": 4,
            "max_new_tokens": 7,
            "generator": torch.Generator().manual_seed(0),
            **options,
        }
        return [new for prompts in batches for new in generate(model, prompts, **settings)]

    assert decode(PROMPTS) == decode(PROMPTS[:1], PROMPTS[1:3], [], PROMPTS[3:])


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.6}, {"top_k": 8, "top_p": 0.8}], ids=str)
def test_samples_follow_the_distribution_that_transformers_draws_from(options):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    model = tiny.model("gpt")
    logits = next_logits(model, [3])[None] / 1.7
    logits = TopKLogitsWarper(options.get("top_k", tiny.VOCABULARY))(None, logits)
    expected = TopPLogitsWarper(options.get("top_p", 1.0))(None, logits)[0].softmax(-1)
    torch.manual_seed(0)
    samples = generate(model, [[3]] * 4000, eos_id=None, max_new_tokens=1, temperature=1.7, **options)
    shares = torch.tensor(samples).flatten().bincount(minlength=tiny.VOCABULARY) / len(samples)
    assert torch.equal(shares > 0, expected > 0)
    tiny.assert_close(shares, expected, 0.02)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_sequence_ends_at_the_last_position(beams):
    for family, lengths in {"gpt": [1, 6, 4, 5], "t5": [6] * 4}.items():
        model = tiny.model(family, max_positions=6)
        assert [
            len(new) for new in generate(model, PROMPTS, eos_id=None, max_new_tokens=99, beams=beams)
        ] == lengths


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"prompts": [[1], []]}, "no tokens"),
        ({"prompts": [[1] * 513]}, "513 tokens.*max_positions is 512"),
        ({"prompts": [[29]]}, "include 29.*vocab_size"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"beams": 0}, "beams is 0"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": 1, "top_p": 0}, "top_p is 0"),
        ({"temperature": 1, "beams": 2}, "does not sample"),
        ({"top_k": 5}, "set a temperature"),
    ],
)
def test_bad_requests(request_, message):
    with pytest.raises(ModelError, match=message):
        generate(tiny.model("gpt"), **{"prompts": [[1]], "eos_id": 0, "max_new_tokens": 2} | request_)


def test_models_that_cannot_generate():
    broken = tiny.model("gpt")
    torch.nn.init.constant_(broken.decoder.norm.weight, torch.inf)
    cases = {
        "Bert": tiny.model("bert"),
        "decoder_start_id": tiny.model("t5", decoder_start_id=None),
        "finite": broken,
    }
    for message, model in cases.items():
        with pytest.raises(ModelError, match=message):
            generate(model, [[1]], eos_id=0, max_new_tokens=2)
