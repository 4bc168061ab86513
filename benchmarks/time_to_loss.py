"""Time to loss: whole `megalith train` commands of the fast recipes, beside the first release's and a tuned AdamW.

python benchmarks/time_to_loss.py [gpt] [bert] [--corpus FILE] [--seeds 3] [--json FILE] [--plot FILE.svg]

All recipes of a family share their data, tokenizer and validation tokens, and finish their schedules.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).resolve().parents[1]
MEGALITH = (sys.executable, "-m", "megalith")
FIRST_SEED = 1234
Row = dict[str, Any]


class Family(NamedTuple):
    tokenizer: str
    preprocessing: str
    level: str
    loss: str
    recipes: dict[str, str]
    """The first is the one to beat."""


FAMILIES = {
    "gpt": Family(
        "GPT2BPETokenizer",
        "--append-eod",
        "document",
        "val_loss",
        {
            "released": "configs/gpt-small.yaml",
            "adamw": "benchmarks/recipes/gpt-small-adamw.yaml",
            "fast": "configs/gpt-small-fast.yaml",
        },
    ),
    "bert": Family(
        "BertWordPieceLowerCase",
        "--split-sentences",
        "sentence",
        "val_token_loss",
        {
            "released": "configs/bert-small.yaml model.norm_position=pre",
            "adamw": "benchmarks/recipes/bert-small-adamw.yaml",
            "fast": "configs/bert-small-fast.yaml",
        },
    ),
}


def prepare(family: Family, corpus: Path, folder: Path) -> list[str]:
    """As `make pretrain-gpt` and `make pretrain-bert` do. Returns the overrides that name the data."""
    for command in (
        (
            "tokenizer",
            "train",
            "--tokenizer-type",
            family.tokenizer,
            "--vocab-size",
            "4096",
            "--output",
            folder,
        ),
        ("preprocess", "--tokenizer", folder, family.preprocessing, "--output-prefix", folder / "data"),
    ):
        subprocess.run([*MEGALITH, *command, "--input", corpus], check=True, stdout=sys.stderr)
    return [f"tokenizer.source={folder}", f"data.prefixes={folder}/data_text_{family.level}"]


def cpu_seconds(process: int) -> float:
    """On Linux."""
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def timed_run(settings: list[str], loss: str, clock: str, folder: Path) -> Row:
    """The command's seconds, and each logged loss with the time at which its row appeared."""
    curves: dict[str, list[tuple[float, float]]] = {"token_loss": [], loss: []}
    metrics, seen = folder / "metrics.jsonl", 0
    command = [*MEGALITH, "train", *settings, f"run_dir={folder}"]
    with tempfile.TemporaryFile("w+") as output:
        began, ended = time.monotonic(), False
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output)
        while not ended:
            time.sleep(0.1)
            seconds = cpu_seconds(process.pid) if clock == "cpu" else time.monotonic() - began
            ended = process.poll() is not None
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            for row in map(json.loads, lines[seen:]):
                for name in curves.keys() & row:
                    curves[name].append((round(seconds, 2), row[name]))
            seen = len(lines)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()[-2000:]}")
    return {
        "seconds": seconds,
        "loss": curves[loss][-1][1],
        "training": curves["token_loss"],
        "validation": curves[loss],
    }


def runs_of(rows: list[Row], family: str) -> dict[str, list[Row]]:
    by_recipe = {
        name: [r for r in rows if (r["family"], r["recipe"]) == (family, name)]
        for name in FAMILIES[family].recipes
    }
    return {name: runs for name, runs in by_recipe.items() if runs}


def show(rows: list[Row], title: str) -> None:
    table = Table(
        "family",
        "recipe",
        "seeds",
        "loss",
        "range",
        "seconds",
        "times faster",
        "loss - released",
        title=title,
    )
    for family in FAMILIES:
        by_recipe = runs_of(rows, family)
        for recipe, runs in by_recipe.items():
            losses, seconds = [run["loss"] for run in runs], fmean(run["seconds"] for run in runs)
            cells = [f"{fmean(losses):.3f}", f"{min(losses):.3f} to {max(losses):.3f}", f"{seconds:.0f}"]
            if recipe != "released" and (released := by_recipe.get("released")):
                cells.append(f"{fmean(run['seconds'] for run in released) / seconds:.2f}")
                # A seed also picks the validation samples, so only runs with the same one compare.
                goals = {run["seed"]: run["loss"] for run in released}
                gaps = [run["loss"] - goals[run["seed"]] for run in runs if run["seed"] in goals]
                cells.append(f"{fmean(gaps):+.3f}" if gaps else "")
            table.add_row(family, recipe, str(len(runs)), *cells)
    Console(width=120).print(table)


def plot(rows: list[Row], clock: str, path: Path) -> None:
    """The first seed's curves."""
    import matplotlib
    from matplotlib.figure import Figure

    families = [family for family in FAMILIES if runs_of(rows, family)]
    figure = Figure(figsize=(4.8 * len(families), 3.3), layout="constrained")
    colours = {"released": "#555555", "adamw": "#d55e00", "fast": "#0072b2"}
    for axes, family in zip(figure.subplots(1, len(families), squeeze=False)[0], families, strict=True):
        by_recipe = runs_of(rows, family)
        for recipe, (run, *_) in by_recipe.items():
            axes.plot(*zip(*run["training"], strict=True), color=colours[recipe], alpha=0.25, linewidth=0.8)
            axes.plot(
                *zip(*run["validation"], strict=True), "o-", color=colours[recipe], markersize=4, label=recipe
            )
        final = [run["loss"] for run, *_ in by_recipe.values()]
        axes.axhline(final[0], color="#555555", linestyle=":", linewidth=1)
        axes.set(title=family.upper(), xlabel=f"{'CPU ' * (clock == 'cpu')}seconds, start-up included")
        axes.set(
            ylabel="validation token loss (faint: training)",
            xlim=0,
            ylim=(min(final) - 0.5, max(final) + 1.5),
        )
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "megalith"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", help="gpt, bert, or by default both")
    parser.add_argument("--corpus", type=Path, help="a text file; by default, Python's documentation")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", action="append", choices=FAMILIES["gpt"].recipes, help="time only these")
    parser.add_argument(
        "--clock", choices=("wall", "cpu"), default="wall", help="cpu suits a busy Linux machine"
    )
    parser.add_argument(
        "--json", type=Path, help="write the runs here, and take over those that it has already"
    )
    parser.add_argument("--plot", type=Path, help="draw loss against time in this file")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"no family {', '.join(unknown)}; choose from {', '.join(FAMILIES)}")

    setting = f"{options.corpus.name if options.corpus else 'Python documentation'}, {options.clock} clock"
    saved = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    if saved.get("setting", setting) != setting:
        parser.error(f"{options.json} has the runs of {saved['setting']}; name another file")
    rows: list[Row] = saved.get("runs", [])
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        corpus = options.corpus or folder / "stdlib.jsonl"
        for name in options.families or FAMILIES:
            family, done = FAMILIES[name], {(r["recipe"], r["seed"]) for r in rows if r["family"] == name}
            seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
            wanted = [
                (r, seed) for seed in seeds for r in options.only or family.recipes if (r, seed) not in done
            ]
            if wanted and not options.corpus:
                subprocess.run([sys.executable, ROOT / "examples/stdlib_corpus.py", corpus], check=True)
            data = prepare(family, corpus, folder / name) if wanted else []
            for recipe, seed in wanted:
                settings = [*family.recipes[recipe].split(), *data, f"seed={seed}"]
                run = timed_run(settings, family.loss, options.clock, folder / f"{name}-{recipe}-{seed}")
                rows.append({"family": name, "recipe": recipe, "seed": seed, **run})
                print(
                    f"{name} {recipe}, seed {seed}: {run['loss']:.3f} in {run['seconds']:.0f} s",
                    file=sys.stderr,
                )
                if options.json:
                    options.json.parent.mkdir(parents=True, exist_ok=True)
                    options.json.write_text(json.dumps({"setting": setting, "runs": rows}) + "\n")
    show(rows, setting)
    if options.plot:
        plot(rows, options.clock, options.plot)


if __name__ == "__main__":
    main()
