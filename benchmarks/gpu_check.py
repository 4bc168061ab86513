"""Runs the GPU tests and the GPU benchmark from this checkout, with no install and no network."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
# FlexAttention takes long to compile.
TEST_PARTS = {"tests": "not flex", "tests-flex": "flex"}


def run_python(*arguments: object) -> int:
    trees = [ROOT / "src", *ROOT.glob("packages/*/src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, trees)), "HF_HUB_OFFLINE": "1"}
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment).returncode


def run_tests(part: str, output: Path) -> int:
    report = output.with_suffix(".xml")
    status = run_python(
        "-m", "pytest", "tests/gpu", "-k", TEST_PARTS[part], "--quiet", f"--junitxml={report}"
    )
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    outcomes = {case.get("name"): next((child.tag for child in case), "passed") for case in cases}
    output.write_text(json.dumps(outcomes, indent=1) + "\n")
    return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="+", help="tests, tests-flex, or a GPU workload of benchmarks/training"
    )
    parser.add_argument("--output", type=Path, required=True, help="the folder for the JSON files")
    options = parser.parse_args()
    if run_python("-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"):
        sys.exit(f"{sys.executable} finds no GPU. On a CPU, use `make test` and `make bench`.")
    options.output.mkdir(parents=True, exist_ok=True)
    failed = []
    for part in options.parts:
        output, began = options.output.resolve() / f"{part}.json", time.monotonic()
        if (
            run_tests(part, output)
            if part in TEST_PARTS
            else run_python("benchmarks/training/run.py", part, "--json", output)
        ):
            failed.append(part)
        print(f"{part} took {time.monotonic() - began:.0f} s", flush=True)
    sys.exit(f"These parts failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
