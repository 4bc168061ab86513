"""The base class of plug-ins, which gives each its typed options."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Plugin:
    """The base of tasks, optimizers and callbacks.

    Settings name one as `kind: module:Class`, and the keys beside `kind` fill its `Options`. In Python, they are
    the constructor's keywords. Either way they are checked, and become `self.options`.
    """

    class Options(BaseModel):
        """The plug-in's options, as a pydantic model. To have any, nest a subclass of this under the same name."""

        model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    options: Any = Options()

    def __init__(self, **options: Any) -> None:
        self.options = self.Options(**options)


def kind_of(plugin: Plugin) -> str:
    """Returns the module:Class by which settings name this plug-in."""
    return f"{type(plugin).__module__}:{type(plugin).__qualname__}"
