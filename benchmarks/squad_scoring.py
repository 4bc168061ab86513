"""Times the whole `megalith eval` command against torchmetrics' SQuAD function alone.

    python benchmarks/squad_scoring.py [dev-v1.1.json predictions.json] [--pairs 100000]

Without files it makes up pairs of SQuAD's shape. Each row's texts get a word of their own, so no cache of
repeated rows could help either side. The command pays for starting Python and for reading its file, which
also holds the questions; torchmetrics is already imported and gets its lists in memory.
"""

import argparse
import itertools
import json
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

# (question, prediction, answers)
Pair = tuple[str, str, list[str]]


def pairs_from_files(dataset: Path, predictions: Path) -> list[Pair]:
    """The answerable questions that have a prediction, since torchmetrics cannot score the others."""
    predicted = json.loads(predictions.read_bytes())
    return [
        (question["question"], predicted[question["id"]], [answer["text"] for answer in question["answers"]])
        for article in json.loads(dataset.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
        if question["answers"] and question["id"] in predicted
    ]


def invented_pairs(count: int = 10_000) -> list[Pair]:
    """Three overlapping answers of about three words, and a prediction that is right two times in three."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 10))) for _ in range(2000)]
    words += [word.title() for word in words[:800]] + [f"{word}," for word in words[:200]]
    words += ["the", "a", "of"] * 130 + ["café", "1914–18"] * 10

    def pair() -> Pair:
        passage = rng.choices(words, k=12)
        spans = [" ".join(passage[rng.choice([2, 3, 3]) : rng.randint(4, 8)]) for _ in range(4)]
        answers = [spans[0], rng.choice(spans[:2]), rng.choice(spans[:3])]
        return " ".join(rng.choices(words, k=10)) + "?", rng.choice([spans[0], spans[3]]), answers

    return [pair() for _ in range(count)]


def distinct_rows(pairs: list[Pair], count: int) -> Iterator[Pair]:
    for number, (question, prediction, answers) in zip(range(count), itertools.cycle(pairs), strict=False):
        yield question, f"{prediction} n{number}", [f"{answer} n{number}" for answer in answers]


def best_of(repeats: int, run: Callable[[], dict[str, float]]) -> tuple[float, dict[str, float]]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        scores = run()
        times.append(time.perf_counter() - start)
    return min(times), scores


def time_command(rows: Iterator[Pair], repeats: int) -> tuple[float, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "predictions.jsonl")
        with path.open("w", encoding="utf-8") as file:
            for question, prediction, answers in rows:
                print(json.dumps({"input": question, "pred": prediction, "label": answers}), file=file)
        command = [sys.executable, "-m", "megalith", "eval", str(path), "--json"]
        return best_of(repeats, lambda: json.loads(subprocess.check_output(command)))


def time_torchmetrics(rows: Iterator[Pair], repeats: int) -> tuple[float, dict[str, float]]:
    from torchmetrics.functional.text import squad

    predictions, targets = [], []
    for number, (_, prediction, answers) in enumerate(rows):
        predictions.append({"id": str(number), "prediction_text": prediction})
        targets.append({"id": str(number), "answers": {"text": answers}})
    return best_of(repeats, lambda: {key: float(value) for key, value in squad(predictions, targets).items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="a SQuAD dataset and a prediction file")
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3, help="the best time is shown")
    arguments = parser.parse_args()
    if len(arguments.files) not in (0, 2):
        parser.error("give both a dataset and a prediction file, or neither")
    pairs = pairs_from_files(*arguments.files) if arguments.files else invented_pairs()

    print(f"{'':20}{'pairs':>10}{'seconds':>9}{'exact_match':>13}{'f1':>8}")
    times = []
    for title, measure, count in (
        ("torchmetrics.squad", time_torchmetrics, arguments.pairs),
        ("megalith eval", time_command, arguments.pairs),
        ("megalith eval", time_command, 10 * arguments.pairs),
    ):
        seconds, scores = measure(distinct_rows(pairs, count), arguments.repeats)
        print(f"{title:20}{count:>10,}{seconds:>9.2f}{scores['exact_match']:>13.2f}{scores['f1']:>8.2f}")
        times.append(seconds)
    print(f"\nThe command is {times[0] / times[1]:.1f}x as fast as torchmetrics' function.")
    print(f"Ten times the rows take {times[2] / times[1]:.1f}x as long.")


if __name__ == "__main__":
    main()
