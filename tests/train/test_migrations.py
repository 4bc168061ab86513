"""Only the migration modules know what earlier releases stored, and each format is written in one version."""

import ast
import inspect
import json
import re
from pkgutil import resolve_name

import pytest

from megalith.train.checkpoint.checkpoints import FORMAT_VERSION
from tests.support import ROOT

# A mention of another release, or a look at the version of something stored other than to refuse a later one.
OLD_FORMAT_KNOWLEDGE = re.compile(
    r"(first|earlier|previous|older|old|that|those|every)[ _]release|3083548|c52f3ea|former[ _]default"
    r"""|\bversion["'\])]* (==|!=|<|<=|in) (\d|\(\d)""",
    re.IGNORECASE,
)


def rule_breaks(source, package):
    """Lists the ways in which a module outside the migrations knows of old formats."""
    breaks = [match[0] for match in OLD_FORMAT_KNOWLEDGE.finditer(source)]
    if package == "train" and ".as_recorded(" in source:
        breaks.append("calls as_recorded")
    imported = []
    for node in ast.walk(ast.parse(source)) if "migrations" in source else ():
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}:{alias.name}" for alias in node.names)
            imported += [name for name in names if "migrations" in name]
    if len(imported) > 1:
        breaks.append("imports several names from the migrations")
    breaks += [f"imports {name}" for name in imported if not inspect.isfunction(resolve_name(name))]
    return breaks


@pytest.mark.parametrize("package", ["train", "tokenize"])
def test_other_modules_at_most_call_one_function_of_the_migrations(package):
    root = ROOT / "packages" / package / "src" / "megalith" / package
    modules = {str(path.relative_to(root)): path for path in root.rglob("*.py")}
    others = {name: path for name, path in modules.items() if not name.startswith("migrations")}
    assert 20 < len(others) < len(modules)
    found = {name: rule_breaks(path.read_text(encoding="utf-8"), package) for name, path in others.items()}
    assert {name: breaks for name, breaks in found.items() if breaks} == {}


@pytest.mark.parametrize(
    "source",
    [
        "# Earlier releases recorded no origin.",
        "def departs_from_first_release(): ...",
        "is_old = config['version'] == 1",
        "tokenizer.as_recorded(fingerprint)",
        "from megalith.train.migrations.config import upgrade_settings, is_written_by_run",
        "from megalith.train.migrations.sweeps import _FORMER_DEFAULTS",
        "from megalith.train.migrations import config",
    ],
)
def test_the_rule_notices_each_kind_of_break(source):
    assert rule_breaks(source, "train")


def test_a_plain_run_writes_the_current_version_with_every_field(baseline):
    checkpoint = baseline("gpt").folder / "checkpoints" / "step=4"
    record, prompts, manifest = (
        json.loads((checkpoint / name).read_text())
        for name in ("checkpoint.json", "prompts.json", "megalith_tokenizer.json")
    )
    assert record["format_version"] == FORMAT_VERSION
    assert (prompts["allow_special"], manifest["splits_specials"]) == (False, False)
