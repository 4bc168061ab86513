"""The error of the shared readers."""


class FormatError(ValueError):
    """A file is not in the form that was expected. The caller adds its name, and raises its own package's error."""
