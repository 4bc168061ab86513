"""The task that pretrains BERT, GPT or T5 on indexed datasets."""

from collections.abc import Sequence

from megalith.train.interfaces.data import Portion, TrainingData
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.pretraining import validation
from megalith.train.tasks.pretraining.corpora import Corpora
from megalith.train.tasks.pretraining.samples import SampleBuilder
from megalith.train.tasks.pretraining.settings import IndexedData
from megalith.train.tasks.pretraining.training_data import BlendedData
from megalith.train.tasks.shared import text


class PretrainingTask(Task):
    """Trains GPT to predict the next token, BERT to fill masks, or T5 to restore spans."""

    def open(self) -> None:
        """Opens the datasets and the tokenizer, and checks that they suit each other and the model."""
        data = self.config.data
        assert isinstance(data, IndexedData)
        self._corpora = corpora = Corpora(self.config, data, self.resumed)
        self._builder = SampleBuilder(corpora)
        self.tokenizer, self.sample_length = corpora.tokenizer, data.seq_length
        self.prompts = self._builder.prompt_format()

    def model(self) -> ModelSpec:
        """Returns the model to train, with an embedding row for each token."""
        return TransformerSpec(self._builder.model)

    def training_data(self) -> TrainingData:
        """Returns the blend of the datasets' training parts."""
        return BlendedData(self._corpora, self._builder)

    def evaluations(self, part: Part) -> list[Evaluation]:
        """Returns one evaluation over all the datasets of this part, or none if it has no data."""
        if not self._corpora.is_scored(part):
            return []
        return [validation.build_evaluation(self._corpora, self._builder, part)]

    def identity(self) -> dict[str, str | None]:
        """Returns the tokenizer's fingerprint, and that a BERT's sentence labels mean sentence order."""
        return super().identity() | {"sentence_task": "order"}

    def evaluation_portions(self, part: Part, evaluations: Sequence[Evaluation]) -> list[Portion]:
        """Returns what each dataset gives to the evaluation."""
        return validation.portions(self._corpora, self._builder, part, evaluations[0])

    def tokenizer_evidence(self) -> str:
        """Says how far the training datasets are known to suit the tokenizer."""
        return text.evidence([dataset.tokenizer_record for dataset in self._corpora.datasets["training"]])
