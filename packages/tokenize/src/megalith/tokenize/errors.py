"""The one error that this library raises for bad input."""


class TokenizerError(ValueError):
    """A tokenizer cannot be found, read or trained. The message says why, and what to do."""

    is_user_error = True
