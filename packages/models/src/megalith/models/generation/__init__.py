"""Text generation and the scoring of given continuations, with a key-value cache.

`generate` schedules the prompts, `search` chooses their tokens, and `decoders` runs the model. `cache` holds the keys
and values, and `prefixes` plans how sequences that start alike share their work.
"""
