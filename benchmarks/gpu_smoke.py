"""The first part of the GPU check: each case of tests/gpu/smoke.py in a process of its own."""

import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from isolated import Case, Result, run_cases
from wheel_needs import ROOT

# A case that compiles may take all the time there is.
_EAGER_SECONDS = 90
# Ranks start after their case's own process, and may have to take turns on one GPU.
_EAGER_RANKS_SECONDS = 180
_ONE_CORE_EACH = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def run_smoke(
    output: Path, environment: Mapping[str, str], names: Sequence[str], jobs: int, deadline: float
) -> bool:
    """Returns whether every case that this machine can run has passed. No `names` means all."""
    results: dict[str, Result] = {}

    def record(result: Result) -> None:
        results[result.name] = result
        print(
            f"{result.outcome:9} {result.seconds:5.0f} s  {result.name:28} {result.reason}".rstrip(),
            flush=True,
        )
        # After each case, since whoever runs this may have a deadline too.
        draft = output.with_suffix(".partial")
        draft.write_text(json.dumps([asdict(result) for result in results.values()], indent=1) + "\n")
        draft.replace(output)

    with tempfile.TemporaryDirectory(prefix="smoke-") as scratch:
        # A GPU image brings pytest plug-ins that would only slow each start.
        environment = {**environment, **_ONE_CORE_EACH, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        listing = Path(scratch, "cases.json")
        lister = Case("list-the-cases", [sys.executable, "-m", "tests.gpu.smoke_cases", str(listing)])
        (listed,) = run_cases([lister], 1, deadline, ROOT, environment)
        if listed.outcome != "passed":
            record(listed)
            return False
        entries = json.loads(listing.read_text())
        if unknown := set(names) - entries.keys():
            sys.exit(f"There is no case {', '.join(sorted(unknown))}. The cases are: {' '.join(entries)}")
        eager, compiled = [], []
        for name in dict.fromkeys(names or entries):
            if obstacle := entries[name]["obstacle"]:
                record(Result(name, "not run", obstacle))
            elif entries[name]["compiles"]:
                compiled.append(Case(name, _pytest(entries[name]["test"], Path(scratch, name))))
            else:
                limit = _EAGER_RANKS_SECONDS if entries[name]["ranks"] > 1 else _EAGER_SECONDS
                eager.append(Case(name, _pytest(entries[name]["test"], Path(scratch, name)), limit))
        # Compiling takes longest and so starts first, but never on every core.
        first = jobs * 3 // 4
        cases = [*compiled[:first], *eager, *compiled[first:]]
        print(f"{len(cases)} cases, {jobs} at a time, {deadline - time.monotonic():.0f} s left.", flush=True)
        with closing(run_cases(cases, jobs, deadline, ROOT, environment)) as ending:
            for result in ending:
                record(result)
    counts = Counter(result.outcome for result in results.values())
    print(f"{', '.join(f'{count} {outcome}' for outcome, count in counts.items())}; see {output}")
    return counts["passed"] == len(cases)


def _pytest(test: str, folder: Path) -> list[str]:
    options = ["-qs", "-rN", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    return [sys.executable, "-m", "pytest", test, *options, f"--basetemp={folder}"]
