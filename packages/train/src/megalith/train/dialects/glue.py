"""GLUE's tasks: the columns of their files, and the words that NeMo's T5 has for them."""

from typing import Any, NamedTuple


class GlueTask(NamedTuple):
    """Describes the files of one GLUE task."""

    texts: tuple[int, ...]
    """The numbers of the columns that hold the texts."""
    label: int
    """The number of the column that holds the label."""
    classes: tuple[str, ...]
    """The labels as the files spell them. A regression task has none."""
    prompt: str
    """The words of T5's prompt: the task's name, and then a name for each text."""
    words: tuple[str, ...] = ()
    """What T5 writes for the classes 0 and 1."""
    metric: str | None = None
    has_header: bool = True

    def as_classification(self) -> dict[str, Any]:
        """Returns the native fields that read this task's files for a classification head."""
        columns = dict(zip(("text", "text_pair"), self.texts, strict=False)) | {"label": self.label}
        return {
            **{f"data.columns.{role}": str(number) for role, number in columns.items()},
            "data.header": self.has_header,
            **({"data.labels": list(self.classes)} if self.classes else {"data.regression": True}),
        }

    def as_pairs(self) -> dict[str, Any]:
        """Returns the native fields that read this task's files as sources and targets for T5."""
        name, *roles = self.prompt.split()
        texts = (f"{role}: {{{column}}}" for role, column in zip(roles, self.texts, strict=True))
        return {
            "data.source_template": " ".join([name, *texts]),
            "data.target_template": f"{{{self.label}{'' if self.classes else ':.1f'}}}",
            "data.target_names": list(self.words) or None,
            "data.header": self.has_header,
        }


_BITS, _ENTAILS = ("0", "1"), ("entailment", "not_entailment")
_MNLI = GlueTask((8, 9), -1, ("contradiction", "entailment", "neutral"), "mnli hypothesis premise")
TASKS = {
    "cola": GlueTask(
        (3,), 1, _BITS, "cola sentence", ("not acceptable", "acceptable"), "matthews_corr_coef", False
    ),
    "sst-2": GlueTask((0,), 1, _BITS, "sst2 sentence", ("negative", "positive")),
    "mrpc": GlueTask(
        (3, 4), 0, _BITS, "mrpc sentence1 sentence2", ("not equivalent", "equivalent"), "binary_f1"
    ),
    "sts-b": GlueTask((7, 8), -1, (), "stsb sentence1 sentence2"),
    "qqp": GlueTask((3, 4), 5, _BITS, "qqp question1 question2", ("not_duplicate", "duplicate"), "binary_f1"),
    "mnli": _MNLI,
    "mnli-mm": _MNLI,
    "qnli": GlueTask((1, 2), -1, _ENTAILS, "qnli question sentence"),
    "rte": GlueTask((1, 2), -1, _ENTAILS, "rte sentence1 sentence2"),
    "wnli": GlueTask((1, 2), -1, _BITS, "wnli sentence1 sentence2"),
}
