"""The errors that this library raises for bad input."""


class TokenizerError(ValueError):
    """Reports that a tokenizer cannot be found, read or trained. The message says why, and what to do."""

    is_user_error = True


class TokenizerHubError(TokenizerError):
    """Reports that the Hugging Face hub failed to answer, so the tokenizer may well exist."""
