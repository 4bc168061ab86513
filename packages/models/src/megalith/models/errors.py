"""The one error that this library raises for a user's mistake."""


class ModelError(ValueError):
    """A model, a batch or a request that cannot be used. The message gives the cause and the fix."""

    is_user_error = True
