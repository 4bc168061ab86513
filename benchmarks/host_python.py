"""Runs this Python on the checkout, with no network and no change to its own packages.

What it lacks comes from wheels/, if that is there.
Usage: python benchmarks/host_python.py -m megalith --help
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from wheel_needs import PROJECT, ROOT, WHEELS, Requirement, allows, choose_wheels, newest_here, project_needs

SCRATCH = ROOT / "runs" / "host-packages"


def host_environment(*, with_tests: bool) -> dict[str, str]:
    """The variables under which this Python finds Megalith and all that it needs."""
    needs = project_needs(with_tests=with_tests)
    wheels, lacking = choose_wheels(needs, _is_installed, partial(newest_here, WHEELS), {})
    if lacking:  # Most are imported only by the command that needs them, so the others still work.
        version = "{}.{}".format(*sys.version_info)
        print(
            f"Warning: {sys.executable} lacks {' '.join(map(str, lacking))}, and {WHEELS} has no fitting wheel. "
            f'`make gpu-wheels ARGS="--python {version}"`, on a machine with a network, bundles the small ones.',
            file=sys.stderr,
        )
    trees = [ROOT / "src", *sorted(ROOT.glob("packages/*/src")), _installed(wheels)]
    path = os.pathsep.join(map(str, filter(None, [*trees, os.environ.get("PYTHONPATH")])))
    return {"HF_HUB_OFFLINE": "1", **os.environ, "PYTHONPATH": path, **_bytecode_cache()}


def _bytecode_cache() -> dict[str, str]:
    """Some images have no bytecode and let none be written, so that every process would compile torch anew."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.cached is None or Path(torch.cached).exists():
        return {}
    return {"PYTHONPYCACHEPREFIX": str(SCRATCH / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}


def _is_installed(need: Requirement) -> bool:
    try:
        return allows(need, importlib.metadata.version(need.name))
    except importlib.metadata.PackageNotFoundError:
        return False


def _installed(wheels: list[Path]) -> Path:
    """A folder with just these wheels, named after them so that another host or bundle never meets it."""
    contents = [PROJECT["version"], sys.implementation.cache_tag, *(wheel.name for wheel in wheels)]
    folder = SCRATCH / hashlib.sha256(" ".join(contents).encode()).hexdigest()[:12]
    if folder.exists():
        return folder
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as scratch:
        draft = Path(scratch, "packages")
        # `megalith --version` reads this.
        record = draft / f"{PROJECT['name']}-{PROJECT['version']}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {PROJECT['name']}\nVersion: {PROJECT['version']}\n"
        )
        if wheels:
            _pip_install(wheels, draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another command has just made the same one.
                raise
    return folder


def _pip_install(wheels: list[Path], folder: Path) -> None:
    names = ", ".join(wheel.name.partition("-")[0] for wheel in wheels)
    print(f"Installing {names} under {SCRATCH}.", file=sys.stderr)
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--no-index", "--no-deps"]
    done = subprocess.run([*command, f"--target={folder}", *wheels], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}Pip could not install the wheels in {WHEELS}.")


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], host_environment(with_tests=False))
