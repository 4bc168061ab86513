"""The task that pretrains BERT, GPT or T5 on indexed datasets."""

from collections.abc import Iterator, Sequence

from megalith.train.interfaces.data import Portion, TrainingData
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.pretraining.contamination import describe_contamination
from megalith.train.tasks.pretraining.corpora import Corpora
from megalith.train.tasks.pretraining.held_out import choose_held_out
from megalith.train.tasks.pretraining.samples import SampleBuilder
from megalith.train.tasks.pretraining.settings import IndexedData
from megalith.train.tasks.pretraining.training_data import BlendedData
from megalith.train.tasks.pretraining.validation import CorpusEvaluation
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
        self._notices: list[str] = []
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
        held_out, notice = choose_held_out(self._corpora, part)
        self._notices += [notice] if notice else []
        if part == "validation" and not held_out:
            self.unscored = ["val_loss"]
        return [CorpusEvaluation(self._corpora, self._builder, part, held_out)] if held_out else []

    def identity(self) -> dict[str, str | None]:
        """Returns the tokenizer's fingerprint, and that a BERT's sentence labels mean sentence order."""
        return super().identity() | {"sentence_task": "order"}

    def evaluation_portions(self, part: Part, evaluations: Sequence[Evaluation]) -> list[Portion]:
        """Returns what each corpus gives to the evaluation."""
        assert isinstance(evaluations[0], CorpusEvaluation)
        return evaluations[0].portions

    def describe_overlap(self) -> Iterator[str]:
        """Yields how many held-out documents are left out, and how much of each suite is in the training data."""
        yield from self._notices
        yield from describe_contamination(self._corpora)

    def tokenizer_evidence(self) -> str:
        """Says how far the training datasets are known to suit the tokenizer."""
        return text.evidence([dataset.tokenizer_record for dataset in self._corpora.datasets["training"]])
