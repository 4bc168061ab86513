"""Estimates the bytes that a micro-batch of full-length samples saves for backward, from the layers' costs."""

from megalith.models import CAUSAL_BAND, CPU_CHUNK_ROWS, GPU_CHUNK_ROWS
from megalith.train.tools.plan.placement import Placement


def block_input(place: Placement, block: int) -> float:
    """Returns the bytes of a block's input, which is all that a fully recomputed block saves."""
    width = place.work.model.hidden_size / place.sequence_ranks
    return place.samples * place.work.tokens(block) * width * place.residual_bytes


def block_saves(place: Placement, block: int) -> float:
    """Returns the bytes that a block saves for backward, without the attention probabilities."""
    work, model, size = place.work, place.work.model, place.compute_bytes
    cost, hidden, tensor = work.costs[block], model.hidden_size, place.parallel.tensor
    # The CPU has no fused RMSNorm, and its dropout keeps a factor where a GPU's keeps a flag.
    norm = 8 if model.norm != "layernorm" and not place.on_gpu else place.weight_bytes
    mask = 1 if place.on_gpu else size
    residual = hidden * (cost.norms * norm + cost.branches * mask * bool(model.hidden_dropout))
    # A branch saves its input whole, since sequence parallelism gathers it.
    whole = size * (cost.branches * hidden + cost.saved_whole) + 4 * cost.saved_fp32
    split = size * cost.saved_split + mask * cost.saved_masks
    per_token = residual / place.sequence_ranks + whole + split / tensor
    per_sample = per_token * work.tokens(block) + work.length * size * cost.encoder_saved / tensor
    # Autocast makes half-precision weights for each pass, and backward needs them.
    casts = sum(place.parameters((range(block, block + 1),), outside=False)) * (size < place.weight_bytes)
    return place.samples * per_sample + size * casts


def scores(place: Placement, block: int) -> float:
    """Returns the bytes of one [batch, heads, queries, keys] tensor, or 0 if fused attention needs none."""
    model, work = place.work.model, place.work
    if place.fuses_bias or (not model.has_position_bias and not _is_spelled_out(place)):
        return 0
    keys: float = work.tokens(block) + work.length * (
        work.is_cross_attending(block) and _is_spelled_out(place)
    )
    if not model.has_encoder:
        keys = min(keys, (keys + CAUSAL_BAND) / 2)
    if work.layers[block].window:
        keys = min(keys, 2 * work.visible_keys(block))
    heads = model.num_heads / place.parallel.tensor
    return place.samples * heads * work.tokens(block) * keys * place.compute_bytes


def attention_saves(place: Placement, block: int) -> float:
    """Returns the bytes that attention saves on top of that, which selective recomputation avoids."""
    return scores(place, block) * (3 if _is_spelled_out(place) else 1)


def _is_spelled_out(place: Placement) -> bool:
    """Returns whether attention saves its probabilities, mask and their product, as it does on a CPU with dropout."""
    return not place.on_gpu and bool(place.work.model.attention_dropout)


def backward_scratch(place: Placement, block: int) -> float:
    """Returns the bytes of the gradients that exist at once while a block is differentiated."""
    model, work = place.work.model, place.work
    width = work.costs[block].inner_width / place.parallel.tensor + 2 * model.hidden_size
    widest = place.samples * work.tokens(block) * width * place.compute_bytes
    return max(widest, scores(place, block))


def head_saves(place: Placement) -> tuple[float, float]:
    """Returns the bytes that the loss saves for its rows and for its matrix: their fp32 gradients, found in forward."""
    width, rows = place.work.model.hidden_size, place.samples * place.work.predicted
    return width * rows * (place.residual_bytes + place.compute_bytes + 4), width * 4 * _columns(place)


def head_scratch(place: Placement) -> float:
    """Returns the loss's temporary bytes: a chunk of logits, its probabilities, the cast matrix and its gradient."""
    size, matrix = place.compute_bytes, place.work.model.hidden_size * _columns(place)
    rows = place.samples * place.work.predicted
    cast = matrix * size * (size < place.weight_bytes)
    if not place.on_gpu:
        return 4 * min(rows, CPU_CHUNK_ROWS) * _columns(place) + cast
    return (4 + size) * min(rows, GPU_CHUNK_ROWS) * _columns(place) + cast + matrix * place.weight_bytes


def _columns(place: Placement) -> float:
    return (place.work.model.vocab_size or 0) / place.parallel.tensor
