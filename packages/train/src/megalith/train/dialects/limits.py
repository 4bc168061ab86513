"""The largest counts that settings may have."""

from megalith.train.config.fields import flatten, native_fields
from megalith.train.config.run import RunConfig
from megalith.train.errors import raise_all

_LARGEST_COUNT = 10**15
# The limits are keyed by the last part of a field's dotted name.
_LARGEST = {
    "workers": 256,
    **dict.fromkeys(("pipeline", "virtual_stages"), 1024),
    **dict.fromkeys(("num_layers", "num_decoder_layers", "sentence_head_layers", "token_head_layers"), 4096),
    **dict.fromkeys(
        ("devices", "tensor", "context", "expert", "rank", "num_heads", "head_size", "num_experts"), 4096
    ),
    **dict.fromkeys(("nodes", "extra_ids", "token_types", "relative_buckets"), 1 << 16),
    **dict.fromkeys(("hidden_size", "ffn_size", "num_classes"), 1 << 20),
    **dict.fromkeys(
        ("vocab_size", "max_positions", "seq_length", "decoder_length", "max_target_length"), 1 << 24
    ),
    **dict.fromkeys(
        ("micro_size", "global_size", "accumulation", "micro_batch_size", "global_batch_size"), 1 << 24
    ),
    "seed": 2**64,
}


def check_counts(config: RunConfig) -> None:
    """Raises if a count is absurdly large. A typing mistake there would keep the other checks busy for hours."""
    values = flatten(config.model_dump())
    raise_all(
        [
            f"`{name}` ({count:,}) is above the limit of {limit:,}; check it."
            for name, count in values.items()
            if name in native_fields()
            and isinstance(count, int)
            and count > (limit := _LARGEST.get(name.rpartition(".")[2], _LARGEST_COUNT))
        ]
    )
