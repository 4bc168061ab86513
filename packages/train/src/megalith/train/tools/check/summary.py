"""Describes a reviewed run in words and tables, as `megalith check` prints it."""

import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Iterator

from megalith import models
from megalith.train.checkpoint.mirror import checkpoints_to_restore
from megalith.train.config.run import RunConfig
from megalith.train.config.task_settings import TableData
from megalith.train.dialects.settings import Settings
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Portion
from megalith.train.optim.schedule import learning_rate
from megalith.train.preflight.job import Job
from megalith.train.preflight.layouts import data_ranks
from megalith.train.preflight.outputs import check_cache_folder
from megalith.train.preflight.plugins import Given
from megalith.train.preflight.review import Review
from megalith.train.preflight.settling import with_values
from megalith.train.preflight.tables import table
from megalith.train.preflight.timeline import drawn_portions
from megalith.train.tasks.shared.showing import printable
from megalith.train.tools.check.fit import check_fit
from megalith.train.tools.check.remote import Cards, review_anywhere

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 60
_TEXT_WIDTH = 100


def summarise(settings: Settings, cards: Cards, build_indices: bool, given: Given) -> str:
    """Reviews a run and returns its description. Only with `build_indices` does it leave sample indices on disk."""
    config = settings.config
    with tempfile.TemporaryDirectory() as scratch:
        has_indices = config.data.builds_indices
        if has_indices and not build_indices:  # Counting some samples takes the indices of one pass.
            check_cache_folder(config)
            config = with_values(config, data={"cache_dir": scratch})
        review = review_anywhere(config, cards, given)
        is_estimated = review.devices.kind == "cuda" and "data" not in config.plugins
        memory, doubts = check_fit(review, cards) if is_estimated else (None, [])
        if cards.memory and "data" in config.plugins:
            raise TrainError("only the built-in tasks' memory can be estimated; leave out --gpu-memory.")
        if cards.memory and not memory:
            raise TrainError("--gpu-memory needs --gpus too, since this run would be on the CPU.")
        sections = {
            "Run": _run(review, memory, settings.read_as),
            "Data": _data(review),
            "Phases": _phases(review),
            "Overlap": map(printable, review.task.describe_overlap()),
            "Examples": map(printable, review.task.describe()),
            "Learning rate": _curve(review),
            "No effect here": _without_effect(settings),
        }
        blocks = [
            f"{title}\n{textwrap.indent(text, '  ')}"
            for title, lines in sections.items()
            if (text := "\n".join(lines))
        ]
    verdict = "No problems found."
    if doubts := [f"  - {settings.respell(doubt)}" for doubt in (*doubts, *review.doubts, *settings.notes)]:
        verdict = "\n".join(["The run can start, but these settings are unlikely to be meant:", *doubts])
    if build_indices:
        Job.of(review)
        blocks.append("The sample indices are built." if has_indices else "This data needs no indices.")
    return "\n\n".join([*blocks, verdict])


def _run(review: Review, memory: str | None, read_as: str | None) -> list[str]:
    """Returns the table that gives the run's model, devices, batch and length."""
    config = review.config
    replicas = data_ranks(config.parallel, review.devices.ranks)
    model = f"{review.spec.name} with {review.parameter_count:,} parameters"
    if review.trained_count < review.parameter_count:
        model += f", {review.trained_count:,} of them trained"
    start = f"resumes after step {review.progress.step:,}" if review.resumed else "starts at step 0"
    if config.init_from and not review.resumed:
        start += f", from {config.init_from}"
    every = config.validation.every
    interval = f"{every:,} step(s)" if every else f"{config.validation.every_epochs:g} epoch(s)"
    devices = f"{review.devices.describe()}{review.describe_splits()}, data parallel {replicas}"
    rows = [
        ("Read as", read_as),
        ("Model", model),
        *(
            ("Frozen", f"{one.spec.name}, split like the model and never saved")
            for one in review.spec.frozen_models.values()
        ),
        ("Plug-ins", ", ".join(section.kind for section in config.plugins.values())),
        ("Tokenizer", _tokenizer(review)),
        ("Devices", f"{devices}; {config.precision.dtype}"),
        ("Memory", memory),
        ("Batch", _batch(review, replicas)),
        ("Length", _length(review)),
        ("Validation", f"every {interval}, and at the end" if review.metrics["validation"] else "none"),
        ("Suites", "; ".join(f"{one.name}: {', '.join(one.job.metrics)}" for one in review.suites)),
        ("Folder", f"{config.run_dir}; {start}"),
        ("Mirror", _mirror(config) if config.checkpoint.mirror else None),
        *_exports(review),
    ]
    return table([(title, text) for title, text in rows if text], left=2)


def _mirror(config: RunConfig) -> str:
    """Returns the mirror's URL, and the step that a run would restore from it, if any."""
    mirror, newer = checkpoints_to_restore(config)
    if not newer:
        return str(mirror.url)
    return (
        f"{mirror.url}; `megalith train` restores step {newer[-1].progress.step:,} from it, and resumes there"
    )


def _tokenizer(review: Review) -> str | None:
    """Returns a line that describes the run's tokenizer, or None if there is nothing to say."""
    if tokenizer := review.task.tokenizer:
        return (
            f"{tokenizer.algorithm} with {tokenizer.vocab_size:,} tokens; {review.task.tokenizer_evidence()}"
        )
    if model := review.config.model:
        return f"none; the data's ids are compared with a vocabulary of {model.vocab_size:,}"
    return None


def _batch(review: Review, replicas: int) -> str:
    """Describes how the global batch is made of micro-batches, accumulation and data parallelism."""
    sizes, micro_size = review.timeline.sizes, review.config.batch.micro_size
    text = (
        f"{sizes.final:,} samples: {micro_size:,} a micro-batch x {sizes.final // (micro_size * replicas):,} "
        f"accumulated x {replicas:,} data parallel"
    )
    return f"{text}, ramping up from {sizes.at(0):,}" if sizes.varies else text


def _length(review: Review) -> str:
    """Describes the run's length in steps, samples and tokens."""
    timeline, sample_length = review.timeline, review.task.sample_length
    text = f"{timeline.last_step:,} steps, {timeline.total_samples:,} samples"
    if sample_length <= 1:
        return text
    bound = "at most " if isinstance(review.config.data, TableData) else ""  # A table's rows vary in length.
    return f"{text}, {bound}{timeline.total_samples * sample_length:,} tokens"


def _exports(review: Review) -> Iterator[tuple[str, str]]:
    """Yields a row for each format that `convert` writes, which says whether this model can have it."""
    if (model := review.spec.config) is None:
        return
    problem = models.hf_problem(model)
    lacking = review.task.tokenizer and review.task.tokenizer.transformers_problem()
    without = f", without its tokenizer. {lacking}" if lacking else ""
    yield "To Hugging Face", f"no: {problem}" if problem else f"as {models.hf_class(model)}{without}"
    yield "To NeMo", f"no: {problem}" if (problem := models.nemo_problem(model)) else "yes"


def _data(review: Review) -> Iterator[str]:
    """Yields the table of what each corpus gives to each split, and its footnotes."""

    def count(number: int | None) -> str:
        return "-" if number is None else f"{number:,}"

    def row(part: str, portion: Portion, drawn: int = 0) -> list[str]:
        """Returns a dataset's row of the table: its sizes, its share, and the samples and epochs that are used."""
        used = portion.share * drawn if portion.drawn is None else portion.drawn
        epochs = f"{used / portion.samples:,.2f}" if portion.samples else "-"
        is_removed = not (portion.share or portion.samples)
        sizes = map(count, (portion.documents, portion.tokens, None if is_removed else portion.samples))
        return [part, portion.name, *sizes, f"{portion.share:.1%}", f"{used:,.0f}", epochs]

    task = review.task
    rows = [["Split", "Corpus", "Documents", "Tokens", "Samples", "Share", "Drawn", "Epochs"]]
    training = drawn_portions(review.data, review.timeline, review.progress)
    rows += [row("training", portion) for portion in training]
    for part, sets in review.evaluations.items():
        drawn = sum(len(evaluation.indices) for evaluation in sets)
        rows += (
            [row(part, portion, drawn) for portion in task.evaluation_portions(part, sets)] if sets else []
        )
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    yield from table(list(zip(*columns, strict=True)), left=2)
    yield "Samples are those of one pass. Drawn and epochs count the whole run, or one evaluation."
    if len(review.progress.blends) > 1:
        yield "The shares are the present ones, and drawn counts the run's other phases too."
    uncounted = review.progress.blends[0].start if review.progress.blends else review.progress.data_origin
    if uncounted:
        yield f"They leave out the {uncounted:,} samples from before the data was restarted."


def _phases(review: Review) -> list[str]:
    """Returns the table of what each corpus gives to each phase of a blend that changes."""
    rows, length = (
        [["Phase", "Samples", "Corpus", "Share", "Drawn", "Tokens", "Epochs"]],
        review.task.sample_length,
    )
    for number, (samples, portions) in enumerate(review.data.phases(), 1):
        for portion in portions:
            drawn = portion.drawn or 0
            epochs = f"{drawn / portion.samples:,.2f}" if portion.samples else "-"
            span = f"{samples.start + 1:,} to {samples.stop:,}"
            rows.append(
                [
                    str(number),
                    span,
                    portion.name,
                    f"{portion.share:.1%}",
                    f"{drawn:,}",
                    f"{drawn * length:,}",
                    epochs,
                ]
            )
    return table(rows, left=3) if len(rows) > 1 else []


def _curve(review: Review) -> Iterator[str]:
    """Yields the learning rate over the remaining steps, as a small bar chart and a table."""
    config, timeline, progress = review.config, review.timeline, review.progress
    steps = range(progress.step + 1, timeline.last_step + 1)
    if not steps:
        yield "The run has no steps left."
        return

    def rate(step: int) -> float:
        """Returns the rate of a step, if no step is skipped from now on."""
        elapsed = progress.updates + step - steps.start
        if config.schedule.unit == "samples":
            elapsed = progress.updated_samples
            if step > steps.start:
                elapsed += timeline.sizes.walk(progress.step, progress.consumed_samples, step - 1, None)[1]
                elapsed -= progress.consumed_samples
        peak, length = config.optimizer.lr, timeline.schedule_length
        return learning_rate(config.schedule, peak, length, elapsed, progress.schedule_origin)

    def spread(count: int) -> list[int]:
        return sorted({steps[(len(steps) - 1) * place // (count - 1)] for place in range(count)})

    yield f"{config.schedule.kind}, with a peak of {config.optimizer.lr:g}"
    heights = (rate(step) / (config.optimizer.lr or 1) for step in spread(_CURVE_WIDTH))
    yield "".join(_BARS[round(height * (len(_BARS) - 1))] for height in heights)
    marks = spread(6)
    yield from table([["step", *(f"{s:,}" for s in marks)], ["rate", *(f"{rate(s):.2e}" for s in marks)]])


def _without_effect(settings: Settings) -> Iterator[str]:
    """Yields the settings that have no effect here, grouped by the reason."""
    by_reason = defaultdict(list)
    for key, reason in settings.without_effect.items():
        by_reason[reason].append(key)
    for reason, keys in by_reason.items():
        yield from textwrap.wrap(", ".join(keys), _TEXT_WIDTH, break_on_hyphens=False, break_long_words=False)
        yield f"    {reason}"
