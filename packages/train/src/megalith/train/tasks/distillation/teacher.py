"""Opens the teacher, checks that it suits the student, and adds it to the student's spec."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor
from torch.nn import functional as F

from megalith import models
from megalith.models import HeadConfig, LazyWeights, ModelConfig, ModelError, Readout
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.config.teacher import TeacherConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.spec import FrozenModel, ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.specs.pretrained import PretrainedSpec, without_unused_heads
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.distillation.losses import LOSS, TEACHER, HeadDistillation, TokenDistillation
from megalith.train.tasks.labelled.label_index import LabelIndex
from megalith.train.tasks.labelled.objective import WeightedLoss

_LABELS_SHOWN = 30


class TeacherSpec(PretrainedSpec):
    """The teacher with the student's outputs: its labels in that order, or as many vocabulary rows as it has.

    `label_order` has the teacher's number for each of the student's labels.
    """

    def __init__(
        self, opened: OpenedModel, student: ModelConfig, readout: Readout, label_order: Sequence[int] = ()
    ) -> None:
        config = without_unused_heads(opened.config)
        if not opened.head:
            config = config.model_copy(update={"vocab_size": student.vocab_size})
        super().__init__(opened, readout, config=config)
        self._label_order = list(label_order)

    @property
    def name(self) -> str:
        """Returns what messages call the teacher."""
        return f"the teacher {self.opened.name}"

    def weights(self, source: Pretrained) -> LazyWeights:
        """Returns the stored weights, with the rows of the output layer changed to match the student's."""
        tensors, rows = dict(source.weights().tensors), self.config.vocab_size or 0
        for name, tensor in tensors.items():
            if self._label_order and name.startswith("head.output."):
                tensors[name] = tensor.then(lambda values: values[self._label_order])
            elif models.BY_VOCABULARY.fullmatch(name) and tensor.shape[0] != rows:
                tensors[name] = tensor.then(partial(_resized, rows), (rows, *tensor.shape[1:]))
        return LazyWeights(tensors)


class StudentSpec(TransformerSpec):
    """A model whose objective reads a teacher's outputs. Validation and the test report its usual loss."""

    regularisers = (*TransformerSpec.regularisers, LOSS)

    def flops(self, work: Mapping[str, float]) -> float:
        """Adds the teacher's forward pass, which is a third of both passes."""
        return super().flops(work) + (self.frozen_models[TEACHER].spec.flops(work) or 0) / 3


def with_teacher(spec: ModelSpec, task: Task) -> StudentSpec:
    """Returns the task's spec with distillation from the run's teacher. Raises if that cannot teach this model."""
    settings, student = task.config.teacher, spec.config
    assert settings and student and isinstance(spec, TransformerSpec)
    opened = open_teacher(settings)
    _check_family(opened, student)
    _check_tokenizer(opened, student, task)
    _check_length(opened, student, task)
    objective: HeadDistillation | TokenDistillation
    order: list[int] = []
    if head := getattr(student, "head", None):
        order = _label_order(opened, head, settings)
        on_labels = spec.objective if isinstance(spec.objective, WeightedLoss) else WeightedLoss(head)
        objective = HeadDistillation(head, on_labels, settings)
    elif opened.head or not getattr(opened.config, "token_head_layers", True):
        raise _unsuited(opened, "has no head that predicts tokens. Name a language model")
    else:
        objective = TokenDistillation(student, opened.config, settings)
    distilled = StudentSpec(student, objective)
    teacher = TeacherSpec(opened, student, objective.read_teacher, order)
    distilled.frozen_models = {TEACHER: FrozenModel(teacher, trains_only=True)}
    return distilled


def open_teacher(settings: TeacherConfig) -> OpenedModel:
    """Returns the teacher with its config read, or raises an error that names the setting."""
    opened = OpenedModel(settings.model)
    try:
        models.check_weights(opened.config, opened.source.weights(), fresh=("sentence_head.", "pooler."))
    except (ModelError, TrainError) as error:
        raise TrainError(f"`teacher.model` is {settings.model}: {error}") from error
    return opened


def _unsuited(teacher: OpenedModel, problem: str) -> TrainError:
    return TrainError(f"the teacher {teacher.name} (`teacher.model`) {problem}.")


def _check_family(teacher: OpenedModel, student: ModelConfig) -> None:
    """Raises unless the teacher has the student's family and, in a T5, its decoder start token."""
    theirs, ours = TransformerSpec(teacher.config).name, TransformerSpec(student).name
    if theirs != ours:
        raise _unsuited(teacher, f"is a {theirs}, and the student a {ours}. Name a {ours}")
    starts = [getattr(config, "decoder_start_id", None) for config in (teacher.config, student)]
    if None not in starts and starts[0] != starts[1]:
        raise _unsuited(
            teacher, f"starts its decoder with token {starts[0]}. Set `model.decoder_start_id` to that"
        )


def _check_tokenizer(teacher: OpenedModel, student: ModelConfig, task: Task) -> None:
    """Raises unless the teacher has learnt every id of the run's data with the same meaning."""
    source, tokenizer = teacher.source, task.tokenizer
    own = source.find_tokenizer()
    known = own.vocab_size if own else teacher.config.vocab_size or 0
    if tokenizer:
        change = source.other_ids(tokenizer)
        if not change and tokenizer.vocab_size > known:
            change = f"it knows {known:,} tokens, and the run's tokenizer has {tokenizer.vocab_size:,}"
    else:
        fingerprints = {source.identity().get("tokenizer"), task.identity()["tokenizer"]} - {None}
        change = "another one made the shards" if len(fingerprints) > 1 else None
        if not fingerprints and teacher.config.vocab_size != student.vocab_size:
            change = f"its vocabulary has {teacher.config.vocab_size:,} rows, and the student's {student.vocab_size:,}"
    if change:
        raise _unsuited(
            teacher,
            f"has another tokenizer: {change}. Name a teacher with the student's tokenizer, or start the student from "
            f"a model with the teacher's; for a new student, set `tokenizer.source`={source.location}",
        )


def _check_length(teacher: OpenedModel, student: ModelConfig, task: Task) -> None:
    """Raises if the task's samples can be longer than the teacher can read."""
    shape, limit = task.config.data.sample_shape(student), teacher.config.position_limit
    longest = max(shape.length, shape.target_length if student.has_encoder and student.has_decoder else 0)
    if limit is not None and longest > limit:
        raise _unsuited(
            teacher,
            f"reads {limit:,} tokens at most, and a sample may have {longest:,}. Set "
            f"`{shape.length_field or 'data.max_length'}` to {limit} or less",
        )


def _label_order(teacher: OpenedModel, head: HeadConfig, settings: TeacherConfig) -> list[int]:
    """Returns the teacher's number for each of the student's labels, and raises unless both have the same head."""
    theirs = teacher.head
    if theirs is None or (theirs.kind, theirs.multi_label) != (head.kind, head.multi_label):
        kind = "multi-label" if head.multi_label else head.kind
        raise _unsuited(teacher, f"has no {kind} head. Fine-tune it on these files first, and name that run")
    if not head.labels and settings.temperature != TeacherConfig.model_fields["temperature"].default:
        raise TrainError("`teacher.temperature` has no use in a regression; remove it.")
    order = list(map(LabelIndex(theirs.labels).find, head.labels))
    found = [number for number in order if number is not None]
    if len(found) == len(order) and sorted(found) == list(range(len(theirs.labels))):
        return found
    listed = ",".join(theirs.labels[:_LABELS_SHOWN]) + ",..." * (len(theirs.labels) > _LABELS_SHOWN)
    if len(set(found)) == len(order):
        spare = next(label for number, label in enumerate(theirs.labels) if number not in found)
        problem, fix = f"also has {spare!r}", f"Set `data.labels`=[{listed}]"
    else:
        lacking = head.labels[order.index(None)] if None in order else "two spellings of a label"
        problem = f"lacks {lacking!r} among {listed}"
        fix = "Give the files the teacher's labels, or fine-tune the teacher on these files first"
    raise _unsuited(teacher, f"has other labels: it {problem}. {fix}")


def _resized(rows: int, values: Tensor) -> Tensor:
    """Returns the first so many rows, with zeros after the last."""
    return F.pad(values, (0, 0) * (values.dim() - 1) + (0, rows - len(values)))
