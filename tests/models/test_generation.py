import random

import pytest
import torch

from megalith.models import ModelError, complete, generate, log_likelihoods
from megalith.models.generation import decoders, prefixes, scheduler, scoring, search
from megalith.models.ops.decoding import DecodingSizes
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


VARIANTS = {
    "gpt": {},
    "llama": {"window": 3},
    "top_k": {"positions": "alibi", "num_kv_heads": 2, "scale_by_layer": True},
    "capacity": {},
    "google_t5": {},
}


def related_prompts(count):
    """Returns prompts of which many start alike, some are equal, and some are the start of others."""
    rng, prompts = random.Random(0), [[5, 9, 2, 7, 7, 1, 3, 3, 8, 2, 6, 4]]
    while len(prompts) < count:
        start = rng.choice(prompts)[: rng.randrange(13)]
        prompts.append(start + rng.choices(range(tiny.VOCABULARY), k=rng.randrange(not start, 4)))
    return prompts


def shrink_sizes(monkeypatch, cache_bytes=2**20):
    """Makes passes, tiles and the cache so small that tiny prompts cross all their borders."""
    sizes = DecodingSizes(rows=4, cache_bytes=cache_bytes, pass_tokens=5, tile_queries=3, call_keys=8)
    for module in (decoders, prefixes, scheduler, scoring):
        monkeypatch.setattr(module, "decoding_sizes", lambda _: sizes)
    monkeypatch.setattr(scheduler, "_LEAST_ROOM", 2)


@pytest.mark.parametrize("family", VARIANTS)
@pytest.mark.parametrize("options", [{}, {"beams": 3}, {"temperature": 1.5}], ids=str)
def test_refilled_rows_shared_prefixes_and_a_full_cache_change_no_result(family, options, monkeypatch):
    model, prompts = tiny.model(family, **VARIANTS[family]).eval(), related_prompts(9)

    def decode(*batches):
        settings = {"eos_id": (4, 7), "max_new_tokens": 8, "generator": torch.Generator().manual_seed(0)}
        return [one for batch in batches for one in complete(model, batch, **settings, **options)]

    alone = decode(*([prompt] for prompt in prompts))
    for cache_bytes in (2**20, 2**13):
        shrink_sizes(monkeypatch, cache_bytes)
        together = decode(prompts)
        assert [one.tokens for one in together] == [one.tokens for one in alone]
    for prompt, (tokens, log_probs, ending) in zip(prompts[:3], together, strict=False):
        expected = [
            next_logits(model, prompt, tokens[:n]).log_softmax(0)[one] for n, one in enumerate(tokens)
        ]
        assert log_probs == pytest.approx([*map(float, expected)], abs=1e-4)
        assert ending == ("limit" if len(tokens) == 8 else "end")


def tokens_read(model):
    """Returns a list that gets the number of tokens in each of the model's passes."""
    counts = []
    model.embedding.register_forward_hook(lambda _, given, __: counts.append(len(given[0])))
    return counts


def test_a_finished_row_gives_its_place_and_its_prefix_to_the_next_prompt():
    model, system = tiny.model("llama"), list(range(20))
    counts, lengths = tokens_read(model), [12, 2, 2, 2, 2, 2]
    results = complete(
        model,
        [[*system, 20 + number] for number in range(6)],
        eos_id=None,
        max_new_tokens=99,
        batch_size=2,
        stop=lambda number, tokens: len(tokens) == lengths[number],
    )
    assert [(len(one.tokens), one.ending) for one in results] == [(length, "stop") for length in lengths]
    # The system prompt once, each prompt's own token, and each new token but the last.
    assert sum(counts) == 20 + 6 + sum(lengths) - 6
    assert len(counts) == 5 + 11, "the short answers must all fit beside the long one's steps"


def test_the_cache_keeps_to_its_limit_whatever_max_new_tokens_is(monkeypatch):
    shrink_sizes(monkeypatch, cache_bytes=2**15)
    model, sizes, make = tiny.model("google_t5"), [], scheduler.make_decoder
    monkeypatch.setattr(scheduler, "make_decoder", lambda *given: sizes.append(given[1:4]) or make(*given))
    new = generate(
        model, related_prompts(6), eos_id=None, max_new_tokens=10**12, stop=lambda _, new: len(new) == 40
    )
    assert [len(tokens) for tokens in new] == [40] * 6
    bytes_per_token = 2 * 2 * 16 * 4
    assert len(sizes) > 1 and all(
        slots * (own + source) * bytes_per_token <= 2**15 for slots, source, own in sizes
    )


@pytest.mark.parametrize("family", VARIANTS)
def test_log_likelihoods_equal_those_of_each_sequence_alone(family, monkeypatch):
    model, pairs = tiny.model(family, **VARIANTS[family]).eval(), []
    for number, tokens in enumerate(prompt for prompt in related_prompts(30) if len(prompt) > 1):
        cut = 1 + number % (len(tokens) - 1)
        pairs += [
            (tokens[:cut], tokens[cut:]),
            (tokens[:cut], [int(next_logits(model, tokens[:cut]).argmax())]),
        ]
    expected = []
    for context, continuation in pairs:
        if family == "google_t5":
            logits = model.logits(torch.tensor([context]), torch.tensor([[0, *continuation[:-1]]]))[0]
        else:
            logits = model.logits(torch.tensor([context + continuation[:-1]]))[0, len(context) - 1 :]
        log_prob = logits.log_softmax(-1)[range(len(logits)), continuation].sum().item()
        expected.append((pytest.approx(log_prob, abs=1e-4), logits.argmax(-1).tolist() == continuation))
    assert log_likelihoods(model, pairs) == expected
    assert log_likelihoods(model, pairs, batch_size=3) == expected
    shrink_sizes(monkeypatch)
    assert log_likelihoods(model, pairs) == expected


def test_shots_and_questions_are_read_once_for_all_their_choices():
    model, shots = tiny.model("gpt"), list(range(20))
    counts = tokens_read(model)
    log_likelihoods(
        model, [([*shots, question, 1], [choice, 2]) for choice in (3, 4, 5) for question in (6, 7)]
    )
    assert sum(counts) == 20 + 2 * (2 + 3)


@pytest.mark.parametrize("top_p", [1.0, 0.9, 0.3])
def test_sorting_only_the_likeliest_tokens_draws_what_a_whole_sort_draws(top_p):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 2000, generator=generator) * torch.linspace(0.1, 6, 200)[:, None]
    draws = torch.rand(200, 1, generator=generator)
    probabilities, tokens = (logits.double() / 0.8).softmax(-1).sort(descending=True)
    totals = (probabilities * (probabilities.cumsum(-1) - probabilities < top_p)).cumsum(-1)
    expected = tokens.gather(1, torch.searchsorted(totals, draws * totals[:, -1:]))
    assert torch.equal(search.Sampler(0.8, 0, top_p).pick(logits, draws), expected)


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
