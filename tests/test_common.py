"""The code in common/ reaches every package that links to it, and brings no dependency that the package lacks."""

import ast
import re
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from tests.support import ROOT

COMMON = ROOT / "common"
LINKED = sorted(link.parent.name for link in ROOT.glob("packages/*/src/megalith/*/_common"))


def libraries(module):
    """Returns the third-party libraries that a module of common/ imports, itself or through its neighbours."""
    found = set()
    for node in ast.walk(ast.parse((COMMON / f"{module}.py").read_bytes())):
        if isinstance(node, ast.ImportFrom):
            found |= libraries(node.module) if node.level else {node.module.partition(".")[0]}
        elif isinstance(node, ast.Import):
            found |= {alias.name.partition(".")[0] for alias in node.names}
    return found - sys.stdlib_module_names


@pytest.mark.parametrize("package", LINKED)
def test_a_package_declares_what_its_shared_modules_import(package):
    project = ROOT / "packages" / package
    source = "".join(path.read_text("utf-8") for path in (project / "src").rglob("*.py"))
    used = {"__init__", *re.findall(r"\b_common(?:\.| import )(\w+)", source)}
    assert len(used) > 1
    dependencies = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set().union(*map(libraries, used)) <= {re.match(r"\w+", line)[0] for line in dependencies}


@pytest.mark.parametrize("package", ["eval", "tokenize"])
def test_a_wheel_built_from_the_sdist_has_the_shared_code(package, tmp_path):
    (sdist,) = SdistBuilder(str(ROOT / "packages" / package)).build(directory=str(tmp_path))
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (project,) = (tmp_path / "unpacked").iterdir()
    (wheel,) = WheelBuilder(str(project)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        shared = {Path(name).name: archive.read(name) for name in archive.namelist() if "/_common/" in name}
    assert shared == {path.name: path.read_bytes() for path in COMMON.glob("*.py")}
