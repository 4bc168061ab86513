"""Runs the GPU tests and the GPU benchmark from this checkout, with no install and no network."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

from gpu_smoke import run_smoke
from gpu_speed import run_speed
from host_python import host_environment
from isolated import Case, run_cases
from wheel_needs import ROOT

PARTS = ("smoke", "speed", "tests")
ON_CPU = os.environ.get("MEGALITH_TEST_DEVICE") == "cpu"
# Each smoke case holds a context on the GPU for each of its ranks.
MOST_JOBS = 16


def run_python(environment: dict[str, str], *arguments: object) -> bool:
    return not subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment).returncode


def run_tests(output: Path, environment: dict[str, str]) -> bool:
    report = output.with_suffix(".xml")
    passed = run_python(environment, "-m", "pytest", "tests/gpu", "--quiet", f"--junitxml={report}")
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    outcomes = {case.get("name"): next((child.tag for child in case), "passed") for case in cases}
    output.write_text(json.dumps(outcomes, indent=1) + "\n")
    return passed


def require_gpu(environment: dict[str, str]) -> None:
    code = "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees none')"
    probe = Case("gpu", [sys.executable, "-c", code])
    (result,) = run_cases([probe], 1, time.monotonic() + 120, ROOT, environment)
    if result.outcome != "passed":
        sys.exit(
            f"{sys.executable} finds no GPU ({result.reason}). On a CPU, use `make test` and `make bench`, "
            "or rehearse with `MEGALITH_TEST_DEVICE=cpu make gpu-check`."
        )


def parse_options() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", help=f"{', '.join(PARTS)}, or a workload of `make bench`")
    parser.add_argument("--output", type=Path, required=True, help="the folder for the JSON files")
    parser.add_argument("--deadline", type=float, default=465, help="seconds for smoke, and for speed")
    parser.add_argument("--workloads", nargs="+", default=[], help="the speed part times only these")
    smoke = parser.add_argument_group("the smoke part")
    smoke.add_argument("--cases", nargs="+", default=[], help="only these")
    smoke.add_argument("--jobs", type=int, default=min(cores, MOST_JOBS), help="cases at a time")
    options = parser.parse_args()
    if options.jobs < 1 or not options.deadline > 0:
        parser.error("--jobs and --deadline must be above 0")
    return options


def main() -> None:
    options, began = parse_options(), time.monotonic()
    # The cases have sessions of their own, and only an orderly exit ends them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    environment = host_environment(with_tests=True)
    if not ON_CPU or set(options.parts) - set(PARTS):
        require_gpu(environment)
    options.output.mkdir(parents=True, exist_ok=True)
    failed = []
    for part in options.parts:
        output = options.output.resolve() / f"{part}.json"
        if part == "smoke":
            passed = run_smoke(output, environment, options.cases, options.jobs, began + options.deadline)
        elif part == "speed":
            passed = run_speed(output, environment, options.workloads, ON_CPU, began + options.deadline)
        elif part == "tests":
            passed = run_tests(output, environment)
        else:
            passed = run_python(environment, "benchmarks/run.py", part, "--json", output)
        if not passed:
            failed.append(part)
        print(f"{part} took {time.monotonic() - began:.0f} s", flush=True)
        began = time.monotonic()
    sys.exit(f"These parts failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
