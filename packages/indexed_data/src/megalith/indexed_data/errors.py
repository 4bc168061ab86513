"""The error that this library raises for bad input."""


class DataError(ValueError):
    """A dataset or a setting cannot be used. The message says where, why and what to do."""

    is_user_error = True
