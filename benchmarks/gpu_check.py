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


def run_python(*arguments: object) -> int:
    trees = [ROOT / "src", *ROOT.glob("packages/*/src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, trees)), "HF_HUB_OFFLINE": "1"}
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment).returncode


def run_tests(output: Path) -> int:
    report = output.with_suffix(".xml")
    status = run_python("-m", "pytest", "tests/gpu", "--quiet", f"--junitxml={report}")
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    outcomes = {case.get("name"): next((part.tag for part in case), "passed") for case in cases}
    output.write_text(json.dumps(outcomes, indent=1) + "\n")
    return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", help="tests, or a GPU workload of benchmarks/training")
    parser.add_argument("--output", type=Path, required=True, help="the folder for the JSON files")
    options = parser.parse_args()
    if run_python("-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"):
        sys.exit(f"{sys.executable} finds no GPU. On a CPU, use `make test` and `make bench`.")
    options.output.mkdir(parents=True, exist_ok=True)
    failed = []
    for part in options.parts:
        output, began = options.output.resolve() / f"{part}.json", time.monotonic()
        is_tests = part == "tests"
        if (
            run_tests(output)
            if is_tests
            else run_python("benchmarks/training/run.py", part, "--json", output)
        ):
            failed.append(part)
        print(f"{part} took {time.monotonic() - began:.0f} s", flush=True)
    sys.exit(f"These parts failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
