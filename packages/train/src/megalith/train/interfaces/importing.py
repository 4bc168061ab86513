"""Imports the plug-ins that settings name, and turns their failures into messages. Nothing else imports users' code."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from megalith.train.config.run import RunConfig
from megalith.train.errors import Problem, TrainError, did_you_mean, is_user_error
from megalith.train.interfaces.plugin import Plugin

P = TypeVar("P", bound=Plugin)


@contextmanager
def importable(config: RunConfig) -> Iterator[None]:
    """Puts `plugin_path` first on Python's path, and turns any error that passes through a plug-in into a TrainError.

    The modules that were imported from there are forgotten afterwards, so that the next run's may have the same names.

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
    """Returns a TrainError with only the plug-in's lines if the traceback passes through one, else the same error."""
    named = [section.kind.partition(":")[0] for section in config.plugins.values()]
    modules = [sys.modules.get(name) for name in (*named, *_modules_in(_folders(config)))]
    files = {getattr(module, "__file__", None) for module in modules}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    if is_user_error(error) or not frames:
        return error
    places = dict.fromkeys(f"\n    {frame.filename}, line {frame.lineno}: {frame.line}" for frame in frames)
    return TrainError(Problem(f"a plug-in failed with {type(error).__name__}: {error}{''.join(places)}"))


def find_class(section: str, kind: str, base: type[P], config: RunConfig) -> type[P]:
    """Imports and returns the class that `<section>.kind` names. Raises unless it is a usable subclass of `base`.

    Call this inside `importable`.
    """
    module_name, _, class_name = kind.partition(":")
    module = _import_module(section, kind, _folders(config))
    found = getattr(module, class_name, None)
    if found is None:
        classes = [name for name, value in vars(module).items() if inspect.isclass(value)]
        raise _error(section, kind, f"{module_name} has no {class_name}.{did_you_mean(class_name, classes)}")
    if problem := _class_problem(found, class_name, base):
        raise _error(section, kind, problem)
    return found


def checked_options(section: str, kind: type[Plugin], values: Mapping[str, Any]) -> BaseModel:
    """Returns a plug-in class's `Options` with these values. Raises every problem, with its key under `section`."""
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


def _import_module(section: str, kind: str, folders: list[str]) -> ModuleType:
    """Imports the module of a "module:Class" setting. Raises if that fails, or if another module shadows it."""
    name = kind.partition(":")[0]
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            places = " or ".join([*(f"in {folder}" for folder in folders), "on Python's path"])
            reason = f"there is no module {name} {places}. Name it without .py or a folder."
            raise _error(section, kind, reason) from None
        reason = f"importing {name} fails{_failing_line(error)} with {type(error).__name__}: {error}"
        raise _error(section, kind, reason) from error
    top_name = name.partition(".")[0]
    users_own = PathFinder.find_spec(top_name, folders)
    if users_own and users_own.origin and top_name not in _modules_in(folders):
        raise _error(
            section, kind, f"Python has another module called {top_name}; rename {users_own.origin}."
        )
    return module


def _failing_line(error: BaseException) -> str:
    """Returns words such as " at task.py, line 3," for the last line that ran in the module which was imported."""
    frames = traceback.extract_tb(error.__traceback__)
    file = next((frame.filename for frame in frames if frame.name == "<module>"), None)
    lines = [frame.lineno for frame in frames if frame.filename == file]
    return f" at {file}, line {lines[-1]}," if lines else ""


def _class_problem(found: Any, name: str, base: type[Plugin]) -> str | None:
    """Returns why `found` cannot serve as a plug-in of that base class, or None if it can."""
    if not (inspect.isclass(found) and issubclass(found, base)):
        return f"{name} is no subclass of megalith.train.{base.__name__}."
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        return f"{name} does not define {' or '.join(missing)}."
    if not (inspect.isclass(found.Options) and issubclass(found.Options, Plugin.Options)):
        return f"its Options must be a subclass of {base.__name__}.Options."
    try:
        inspect.signature(found).bind(**dict.fromkeys(found.Options.model_fields))
    except TypeError as error:
        return f"its constructor must take its Options as keywords, and no more ({error})."
    return None


def _error(section: str, kind: str, reason: str) -> TrainError:
    return TrainError(Problem(f"{section}.kind is {kind}, but {reason}", (f"{section}.kind",)))


def _folders(config: RunConfig) -> list[str]:
    """Returns the folders to search before Python's path: `plugin_path`, if the run has plug-ins."""
    path = config.plugin_path if config.plugins else None
    return [str(Path(path).expanduser().resolve())] if path else []


def _modules_in(folders: list[str]) -> list[str]:
    """Returns the modules that were imported from these folders, but not from a virtual environment inside one."""

    def is_from_there(name: str, module: object) -> bool:
        """Returns whether a module was imported from one of the folders."""
        file = getattr(module, "__dict__", {}).get("__file__")
        stems = (str(Path(folder, name.partition(".")[0])) for folder in folders)
        return isinstance(file, str) and any(file.startswith((f"{stem}.", f"{stem}/")) for stem in stems)

    return [name for name, module in list(sys.modules.items()) if folders and is_from_there(name, module)]
