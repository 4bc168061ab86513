"""Works out which wheels a host needs for this checkout. It runs before any dependency is installed."""

import email
import tomllib
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

try:
    from packaging import requirements, tags, utils
except ImportError:  # A bare Python has only pip's copy.
    from pip._vendor.packaging import requirements, tags, utils

Requirement, normal_name = requirements.Requirement, utils.canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / "wheels"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
_TEST_TOOLS = ("hypothesis", "pytest")


def project_needs(*, with_tests: bool) -> list[Requirement]:
    tools = map(Requirement, PROJECT["optional-dependencies"]["dev"] if with_tests else ())
    return [*map(Requirement, PROJECT["dependencies"]), *(tool for tool in tools if tool.name in _TEST_TOOLS)]


def allows(need: Requirement, version: object) -> bool:
    return version is not None and need.specifier.contains(str(version), prereleases=True)


def newest_here(folder: Path, need: Requirement) -> Path | None:
    """The folder's newest wheel that meets the need and runs on this Python."""
    supported, fitting = set(tags.sys_tags()), {}
    for wheel in folder.glob("*.whl"):
        name, version, _, wheel_tags = utils.parse_wheel_filename(wheel.name)
        if name == normal_name(need.name) and allows(need, version) and wheel_tags & supported:
            fitting[version] = wheel
    return fitting[max(fitting)] if fitting else None


def choose_wheels(
    needs: Iterable[Requirement],
    host_has: Callable[[Requirement], bool],
    find: Callable[[Requirement], Path | None],
    markers: Mapping[str, str],
) -> tuple[list[Path], list[Requirement]]:
    """The wheels for what the host lacks and for their own needs, then the needs that have no wheel.

    Pip's resolver would follow torch into CUDA, and reads markers for the Python that it runs on.
    """
    limits: dict[str, Requirement] = {}
    chosen: dict[str, Path | None] = {}
    waiting, seen = [(need, "") for need in needs], set()
    while waiting:
        need, extra = waiting.pop(0)
        if str(need) in seen or (need.marker and not need.marker.evaluate({**markers, "extra": extra})):
            continue
        seen.add(str(need))
        name = normal_name(need.name)
        limit = limits.setdefault(name, Requirement(name))
        limit.specifier &= need.specifier
        if host_has(limit):
            continue
        wheel = chosen.get(name)
        if wheel is None or not allows(limit, utils.parse_wheel_filename(wheel.name)[1]):
            wheel = chosen[name] = find(limit)
        if wheel:
            waiting += [(own, extra) for own in _needs_of(wheel) for extra in ("", *need.extras)]
    return sorted(filter(None, chosen.values())), [limits[name] for name in chosen if not chosen[name]]


def _needs_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (n for n in archive.namelist() if n.count("/") == 1 and n.endswith("-info/METADATA"))
        return list(
            map(Requirement, email.message_from_bytes(archive.read(metadata)).get_all("Requires-Dist", []))
        )
