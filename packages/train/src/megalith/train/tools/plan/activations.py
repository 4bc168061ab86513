"""The bytes that one micro-batch of full-length samples saves for backward, following the models' code."""

from megalith.models import CAUSAL_BAND, CPU_CHUNK_ROWS, GPU_CHUNK_ROWS, RESIDUAL_NETWORK_BLOCKS
from megalith.train.tools.plan.placement import Placement


def block_input(place: Placement, block: int) -> float:
    """All that a block keeps when it is recomputed."""
    width = place.work.model.hidden_size / place.sequence_ranks
    return place.samples * place.work.tokens(block) * width * place.residual_bytes


def block_saves(place: Placement, block: int) -> float:
    """Without the attention probabilities."""
    work, model, size = place.work, place.work.model, place.compute_bytes
    hidden, tensor = model.hidden_size, place.parallel.tensor
    queries, keys = (heads * model.head_width / tensor for heads in (model.num_heads, model.kv_heads))
    # The CPU has no fused RMSNorm, and its dropout keeps a factor where a GPU's keeps a flag.
    norm = 8 if model.norm == "rmsnorm" and not place.on_gpu else place.weight_bytes
    mask = 1 if place.on_gpu else size
    # A branch saves its norm's input, its dropout's mask, and its own input, which a split sequence gathers.
    branch = hidden * ((norm + mask * bool(model.hidden_dropout)) / place.sequence_ranks + size)

    attention = size * (
        2 * queries + 2 * keys + (queries + keys) * ((model.positions == "rotary") + model.qk_norm)
    )
    inner = size * ((1 if model.activation == "relu" else 2) + 2 * model.gated) + mask * bool(
        model.ffn_dropout
    )
    per_token = 2 * branch + attention + inner * work.inner_width(block) / tensor
    if moe := work.experts(block):
        per_token += hidden * (4 - size + work.experts_per_token(block) * (2 * size + 4))
        if moe.residual_network:
            per_token += hidden * RESIDUAL_NETWORK_BLOCKS * (place.weight_bytes + size + 4 * size / tensor)
    per_sample = per_token * work.tokens(block)
    if work.is_cross_attending(block):
        per_sample += work.target_length * (branch + 2 * size * queries) + work.length * 2 * size * keys
    # Autocast makes half-precision weights for each pass, and backward needs them.
    casts = sum(place.parameters((range(block, block + 1),), outside=False)) * (size < place.weight_bytes)
    return place.samples * per_sample + size * casts


def scores(place: Placement, block: int) -> float:
    """The bytes of one [batch, heads, queries, keys] tensor, or 0 if fused attention needs none."""
    model, work = place.work.model, place.work
    if place.fuses_bias or (not model.has_position_bias and not _is_spelled_out(place)):
        return 0
    keys: float = work.tokens(block) + work.length * (
        work.is_cross_attending(block) and _is_spelled_out(place)
    )
    if work.is_causal:
        keys = min(keys, (keys + CAUSAL_BAND) / 2, 2 * work.reach)
    heads = model.num_heads / place.parallel.tensor
    return place.samples * heads * work.tokens(block) * keys * place.compute_bytes


def attention_saves(place: Placement, block: int) -> float:
    """What selective recomputation does without."""
    model = place.work.model
    if place.fuses_bias and model.attention_dropout:  # The outputs of FlexAttention's two calls.
        width = model.num_heads * model.head_width / place.parallel.tensor
        return 2 * place.samples * place.work.tokens(block) * width * place.compute_bytes
    return scores(place, block) * (3 if _is_spelled_out(place) else 1)


def _is_spelled_out(place: Placement) -> bool:
    """On the CPU, attention with dropout keeps the probabilities, the mask and their product."""
    return not place.on_gpu and bool(place.work.model.attention_dropout)


def backward_scratch(place: Placement, block: int) -> float:
    """The gradients that exist at once while a block is differentiated."""
    model, work = place.work.model, place.work
    width = work.inner_width(block) / place.parallel.tensor + 2 * model.hidden_size
    widest = place.samples * work.tokens(block) * width * place.compute_bytes
    return max(widest, scores(place, block))


def head_saves(place: Placement) -> tuple[float, float]:
    """For its rows, and for its matrix: the loss takes its gradients in the forward pass, and keeps them in fp32."""
    width, rows = place.work.model.hidden_size, place.samples * place.work.predicted
    return width * rows * (place.residual_bytes + place.compute_bytes + 4), width * 4 * _columns(place)


def head_scratch(place: Placement) -> float:
    """One chunk of logits and its probabilities, the matrix as the products use it, and its gradient."""
    size, matrix = place.compute_bytes, place.work.model.hidden_size * _columns(place)
    rows = place.samples * place.work.predicted
    cast = matrix * size * (size < place.weight_bytes)
    if not place.on_gpu:
        return 4 * min(rows, CPU_CHUNK_ROWS) * _columns(place) + cast
    return (4 + size) * min(rows, GPU_CHUNK_ROWS) * _columns(place) + cast + matrix * place.weight_bytes


def _columns(place: Placement) -> float:
    return (place.work.model.vocab_size or 0) / place.parallel.tensor
