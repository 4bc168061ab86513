"""Finds the classes that settings name, and words what goes wrong in them. Nothing else imports a user's code."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from megalith.train.config.run import RunConfig
from megalith.train.errors import Problem, TrainError, did_you_mean, is_user_error
from megalith.train.interfaces.plugin import Plugin

P = TypeVar("P", bound=Plugin)


@contextmanager
def importable(config: RunConfig) -> Iterator[None]:
    """Inside, `plugin_path` leads Python's path, and an error that passes through a plug-in is a TrainError.

    Its modules are forgotten afterwards, so that the next run's may have the same names.
    """
    folders, known = _folders(config), set(sys.modules)
    sys.path[:0] = folders
    importlib.invalidate_caches()
    try:
        yield
    except Exception as error:
        if (blamed := blame(error, config)) is error:
            raise
        raise blamed from error
    finally:
        for name in set(_modules_in(folders)) - known:
            del sys.modules[name]
        for folder in folders:
            sys.path.remove(folder)


def blame(error: Exception, config: RunConfig) -> Exception:
    """If a named plug-in had a part in the error, one that lists its own lines alone. Otherwise the same."""
    named = [section.kind.partition(":")[0] for section in config.plugins.values()]
    modules = [sys.modules.get(name) for name in (*named, *_modules_in(_folders(config)))]
    files = {getattr(module, "__file__", None) for module in modules}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    if is_user_error(error) or not frames:
        return error
    places = dict.fromkeys(f"\n    {f.filename}, line {f.lineno}: {f.line}" for f in frames)
    return TrainError(Problem(f"a plug-in failed with {type(error).__name__}: {error}{''.join(places)}"))


def find_class(section: str, kind: str, base: type[P], config: RunConfig) -> type[P]:
    """`section` is where the settings name it. Call this inside `importable`."""

    def refusal(reason: str) -> TrainError:
        return TrainError(Problem(f"{section}.kind is {kind}, but {reason}", (f"{section}.kind",)))

    name, _, attribute = kind.partition(":")
    top, folders = name.partition(".")[0], _folders(config)
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            places = " or ".join([*(f"in {folder}" for folder in folders), "on Python's path"])
            raise refusal(f"there is no module {name} {places}. Name it without .py or a folder.") from None
        frames = traceback.extract_tb(error.__traceback__)
        file = next((frame.filename for frame in frames if frame.name == "<module>"), None)
        place = "".join(
            [f" at {file}, line {frame.lineno}," for frame in frames if frame.filename == file][-1:]
        )
        raise refusal(f"importing {name} fails{place} with {type(error).__name__}: {error}") from error
    beside = PathFinder.find_spec(top, folders)
    if beside and beside.origin and top not in _modules_in(folders):
        raise refusal(f"Python has another module called {top}; rename {beside.origin}.")
    found = getattr(module, attribute, None)
    if found is None:
        classes = [key for key, value in vars(module).items() if inspect.isclass(value)]
        raise refusal(f"{name} has no {attribute}.{did_you_mean(attribute, classes)}")
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise refusal(f"{attribute} is no subclass of megalith.train.{base.__name__}.")
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise refusal(f"{attribute} does not define {' or '.join(missing)}.")
    if not (inspect.isclass(found.Options) and issubclass(found.Options, Plugin.Options)):
        raise refusal(f"its Options must be a subclass of {base.__name__}.Options.")
    try:
        inspect.signature(found).bind(**dict.fromkeys(found.Options.model_fields))
    except TypeError as error:
        raise refusal(f"its constructor must take its Options as keywords, and no more ({error}).") from None
    return found


def checked_options(section: str, kind: type[Plugin], values: Mapping[str, Any]) -> BaseModel:
    try:
        return kind.Options.model_validate(values)
    except ValidationError as error:
        problems, known = [], [f"{section}.{name}" for name in kind.Options.model_fields]
        for detail in error.errors():
            key = ".".join([section, *map(str, detail["loc"])])
            text = {
                "missing": f"{key} is not set; {kind.__name__} needs it.",
                "extra_forbidden": f"{key} is not an option of {kind.__name__}.{did_you_mean(key, known)}",
            }.get(detail["type"], f"{key} cannot be {detail['input']!r}: {detail['msg']}.")
            problems.append(Problem(text, (key,)))
        raise TrainError(*problems) from None


def _folders(config: RunConfig) -> list[str]:
    path = config.plugin_path if config.plugins else None
    return [str(Path(path).expanduser().resolve())] if path else []


def _modules_in(folders: list[str]) -> list[str]:
    """Those that were found there, and not in an environment that merely lies below."""

    def lies_there(name: str, module: object) -> bool:
        file = getattr(module, "__dict__", {}).get("__file__")
        stems = (str(Path(folder, name.partition(".")[0])) for folder in folders)
        return isinstance(file, str) and any(file.startswith((f"{stem}.", f"{stem}/")) for stem in stems)

    return [name for name, module in list(sys.modules.items()) if folders and lies_there(name, module)]
