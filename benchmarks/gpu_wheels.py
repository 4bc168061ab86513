"""Downloads into wheels/ what an offline Linux host with PyTorch may lack, to be carried there with the checkout."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from wheel_needs import WHEELS, Requirement, allows, choose_wheels, normal_name, project_needs

# Built for the host's driver, or too large to carry.
LEFT_TO_THE_HOST = re.compile(
    "torch|triton|nvidia-.*|cuda-.*|numpy|scipy|pandas|pyarrow|numba|llvmlite|h5py|matplotlib|tensorboard"
)
# Pure Python, but published only as source, so a wheel that is built here suits any host.
BUILT_HERE = ("rouge-score",)
LISTING = WHEELS / "bundled.txt"


def read_freeze(path: Path) -> dict[str, str | None]:
    """Each package's version, or None for one that was installed from a file."""
    entries = re.findall(r"^([\w.-]+)(?:==(\S+)| @ )", path.read_text(encoding="utf-8"), re.MULTILINE)
    if not entries:
        raise ValueError(f"{path} has no line such as torch==2.11.0; give the output of `pip freeze`")
    return {normal_name(name): version or None for name, version in entries}


def markers_of(python: str, machine: str) -> dict[str, str]:
    return {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "platform_machine": machine,
        "platform_system": "Linux",
        "sys_platform": "linux",
        "os_name": "posix",
    }


def download(need: Requirement, python: str, glibc: int, machine: str, scratch: str) -> Path:
    # Pip takes each tag literally, although a host also runs what was built for an older glibc.
    platforms = [*(f"manylinux_2_{minor}" for minor in range(glibc, 4, -1)), "manylinux2014"]
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={python}", "--implementation=cp", f"--dest={folder}"]
    command += [f"--platform={platform}_{machine}" for platform in platforms]
    if normal_name(need.name) in BUILT_HERE:
        command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", f"--wheel-dir={folder}"]
    if subprocess.run([*command, str(need)]).returncode:
        sys.exit(f"No wheel of {need} could be had for Python {python} on {machine}. {WHEELS} is unchanged.")
    (wheel,) = folder.iterdir()
    return wheel


def replace_bundle(wheels: list[Path]) -> None:
    """Wheels that someone added by hand stay."""
    WHEELS.mkdir(exist_ok=True)
    for name in LISTING.read_text().split() if LISTING.exists() else ():
        (WHEELS / Path(name).name).unlink(missing_ok=True)
    LISTING.write_text("".join(f"{wheel.name}\n" for wheel in wheels))
    for wheel in wheels:
        shutil.move(wheel, WHEELS / wheel.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the host's Python (default: %(default)s)")
    parser.add_argument("--platform", default="manylinux_2_28_x86_64", help="its tag (default: %(default)s)")
    parser.add_argument("--freeze", type=Path, help="its `pip freeze`, to bundle only what it lacks")
    options = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", options.python):
        parser.error("--python takes a version such as 3.12")
    if not (platform := re.fullmatch(r"manylinux_2_(\d+)_(\w+)", options.platform)):
        parser.error("--platform takes a tag such as manylinux_2_28_aarch64")
    glibc, machine = int(platform[1]), platform[2]
    try:
        frozen = read_freeze(options.freeze) if options.freeze else {}
    except (OSError, ValueError) as error:
        parser.error(str(error))

    def host_has(need: Requirement) -> bool:
        return need.name in frozen and (frozen[need.name] is None or allows(need, frozen[need.name]))

    with tempfile.TemporaryDirectory() as scratch:

        def find(need: Requirement) -> Path | None:
            is_left = LEFT_TO_THE_HOST.fullmatch(need.name)
            return None if is_left else download(need, options.python, glibc, machine, scratch)

        markers = markers_of(options.python, machine)
        wheels, left = choose_wheels(project_needs(with_tests=True), host_has, find, markers)
        size = sum(wheel.stat().st_size for wheel in wheels) / 2**20
        replace_bundle(wheels)
    print(
        f"{WHEELS}: {len(wheels)} wheels, {size:.1f} MiB, for Python {options.python} on {options.platform}."
    )
    if left:
        verb = "lacks these, and they are never bundled" if frozen else "must have these already"
        print(f"The host {verb}: {' '.join(map(str, left))}")


if __name__ == "__main__":
    main()
