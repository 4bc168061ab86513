"""The base of the `predict` jobs that label inputs with a model's head."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Decoding, Prediction, PredictJob
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.labelled.processor import Processor, describe_head


class HeadPrediction(PredictJob):
    """Reads and tokenizes inputs as the model's training did, and gives the head's prediction for each."""

    processor_class: ClassVar[type[Processor]]
    own_options: ClassVar[Sequence[str]] = ()
    """The task's `predict_options`. Each replaces the field of the same name in the `InputFormat`."""

    @classmethod
    def offer(cls, model: OpenedModel, options: Mapping[str, Any]) -> Offer | None:
        """Offers to serve any model whose head the processor serves."""
        head = model.head
        if head is None or not cls.processor_class.serves(head):
            return None
        return Offer(
            Match.MODEL, describe_head(head), cls.own_options, (*cls.processor_class.roles, "ignore")
        )

    def read(self, file: str, columns: Mapping[str, str], header: bool | None) -> Sequence[Example]:
        """Returns the file's examples, without their labels."""
        return list(self._processor(columns, header).open(file, labelled=False).examples)

    def predict(self, inputs: Sequence[Any], runner: BatchRunner, decoding: Decoding) -> list[Prediction]:
        """Returns the head's prediction for each example, text, or tuple of texts."""
        processor = self._processor({}, None, top_k=decoding.top_k or None)
        examples = inputs if isinstance(inputs[0], Example) else processor.examples_of(inputs)
        rows = processor.encode(examples)
        processor.report_long("the input", rows.long_examples, len(examples))
        predictions, _ = processor.run(runner, examples, rows)
        return predictions

    def _processor(
        self, columns: Mapping[str, str], header: bool | None, top_k: int | None = None
    ) -> Processor:
        """Returns a processor that reads inputs as training did, apart from these options."""
        form = InputFormat.like_training(self.model.identity).with_columns(columns)
        form = form.with_options(header=header, top_k=top_k, **self.options)
        return self.processor_class(form, self.model.tokenizer, self.model.config)
