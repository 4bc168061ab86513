"""Each package's wheel works by itself, outside the checkout."""

import ast
import glob
import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support import ROOT

PACKAGES = sorted(path.name for path in (ROOT / "packages").iterdir())
WITHOUT_TORCH = ("eval", "indexed_data", "tokenize")


def install(projects, folder):
    for project in projects:
        (wheel,) = WheelBuilder(str(project)).build(directory=str(folder), versions=["standard"])
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder / "site")


def run_installed(code, folder):
    """With -S, Python does not read the file that points to the checkout."""
    paths = os.pathsep.join([str(folder / "site"), sysconfig.get_path("purelib")])
    command, environment = [sys.executable, "-S", "-c", code], os.environ | {"PYTHONPATH": paths}
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(
    ("package", "expected"),
    [
        ("eval", "93.3"),
        ("indexed_data", "50 [ 3  4  5"),
        ("models", "[[3, 4, 5, 6]]"),
        ("tokenize", "the lighthouse"),
        ("train", " the lamp and the ferry"),
    ],
)
def test_the_readme_example_runs_from_the_wheel(package, expected, tmp_path):
    """tests/parallel runs that package's example, which starts ranks."""
    install([ROOT / "packages" / name for name in PACKAGES if package in (name, "train")], tmp_path)
    _, block = (ROOT / "packages" / package / "README.md").read_text().split("```python")
    no_torch = "import sys; sys.modules['torch'] = None\n" * (package in WITHOUT_TORCH)
    assert expected in run_installed(no_torch + block.partition("```")[0], tmp_path)


def test_the_bundle_holds_every_source_file_and_its_help_imports_no_library(tmp_path):
    install([ROOT], tmp_path)
    trees = [ROOT / "src", *ROOT.glob("packages/*/src")]
    # Unlike pathlib, glob follows the links to the common code.
    sources = {Path(name) for tree in trees for name in glob.glob("**/*.py", root_dir=tree, recursive=True)}  # noqa: PTH207
    assert {path.relative_to(tmp_path / "site") for path in tmp_path.rglob("*.py")} == sources
    code = "import sys; sys.modules.update(torch=None, numpy=None); import megalith.cli; megalith.cli.main(['--help'])"
    assert "preprocess" in run_installed(code, tmp_path)


def test_torchs_private_names_are_used_in_one_module_of_each_package():
    def dotted(node):
        return (
            f"{dotted(node.value)}.{node.attr}"
            if isinstance(node, ast.Attribute)
            else getattr(node, "id", "")
        )

    def names(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from (
                    f"{getattr(node, 'module', '') or ''}.{alias.name}".lstrip(".") for alias in node.names
                )
            yield dotted(node)

    users = {
        path.name
        for path in [*ROOT.glob("packages/*/src/**/*.py"), *ROOT.glob("src/**/*.py")]
        if any(
            re.match(r"(torch|dist|nn|F)\b.*\._[a-zA-Z]", name)
            for name in names(ast.parse(path.read_bytes()))
        )
    }
    assert users == {"torch_internals.py"}
