"""Recognises a fine-tuned head from transformers' class names, configs and weight names."""

from collections.abc import Mapping
from typing import Any

from ...config import HeadConfig
from ...tensors.lazy import Tensors

TASKS = {
    "classification": "ForSequenceClassification",
    "regression": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "spans": "ForQuestionAnswering",
}
_MULTI_LABEL = "multi_label_classification"
_THRESHOLD = "multi_label_threshold"  # Our own key, which transformers keeps as an attribute of the config.
_HEADS = ("classifier.", "classification_head.", "qa_outputs.", "score.", "multiple_choice_head.")
_OUTPUTS = ("classifier.weight", "classifier.out_proj.weight", "score.weight", "qa_outputs.weight")


def with_problem_type(head: HeadConfig, settings: Mapping[str, Any]) -> HeadConfig:
    """Returns the head as a multi-label one if transformers' config says so, with any threshold that it stores."""
    if head.kind != "classification" or settings.get("problem_type") != _MULTI_LABEL:
        return head
    threshold = settings.get(_THRESHOLD, head.threshold)
    return HeadConfig(**head.model_dump() | {"multi_label": True, "threshold": threshold})


def has_task_head(stored: Tensors) -> bool:
    """Returns whether any of these tensors belongs to a classifier or another task's head."""
    return any(name.startswith(_HEADS) for name in stored)


def stored_head(
    settings: Mapping[str, Any], stored: Tensors, kinds: tuple[str, ...]
) -> tuple[str, list[str]] | None:
    """Returns the kind and the labels of a checkpoint's task head, or None if it has none.

    Raises ValueError unless it is one of `kinds`.
    """
    if not (name := next((name for name in stored if name.startswith(_HEADS)), None)):
        return None
    classes = " ".join(settings.get("architectures") or [])
    output = next((stored[name] for name in _OUTPUTS if name in stored), None)
    by_name = "spans" if name.startswith("qa_outputs.") else "classification"
    kind = next((kind for kind, task in TASKS.items() if task in classes), by_name)
    if output is None or kind not in kinds or "MultipleChoice" in classes:
        raise ValueError(
            f"it is a {classes or 'fine-tuned model'}, whose head ({name}) cannot be read; give the model that it "
            "started from"
        )
    if kind == "spans" or (kind == "classification" and output.shape[0] == 1):
        return "spans" if kind == "spans" else "regression", []
    if settings.get("problem_type") == "regression":
        raise ValueError(f"its head gives {output.shape[0]} numbers, and only one can be read")
    names = {int(number): str(label) for number, label in (settings.get("id2label") or {}).items()}
    return kind, [names.get(number, f"LABEL_{number}") for number in range(output.shape[0])]


def head_settings(head: HeadConfig) -> dict[str, Any]:
    """Returns the keys of config.json that describe a task's head."""
    if head.kind == "spans":
        return {}
    labels = head.labels or ("LABEL_0",)
    problems = {"classification": "single_label_classification", "regression": "regression"}
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: number for number, label in enumerate(labels)},
        "problem_type": _MULTI_LABEL if head.multi_label else problems.get(head.kind),
        **({_THRESHOLD: head.threshold} if head.multi_label else {}),
    }
