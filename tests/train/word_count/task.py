from megalith.indexed_data import read_lines
from megalith.models import task_head
from megalith.train import Evaluation, Rows, Task, TransformerSpec
from megalith.train.tasks.shared import text
from tests.train.word_count.data import Lines


class WordCountTask(Task):
    def open(self):
        self.tokenizer = text.open_tokenizer(self.config, self.resumed)
        self._lines = Lines(read_lines(self.config.data.lines), self.tokenizer)

    def model(self):
        model = text.with_vocabulary(self.config, self.tokenizer)
        return TransformerSpec(model.model_copy(update={"head": task_head(model, "regression", ())}))

    def training_data(self):
        return Rows(self._lines, self.config)

    def evaluations(self, part):
        return [Evaluation(self._lines)] if part == "validation" else []

    def identity(self):
        return super().identity() | {"counts": "words"}

    def describe(self):
        yield f"{self._lines.counts.sum():.0f} words in all"

    def describe_sample(self, sample):
        yield f"a line of {sample['labels']:.0f} word(s)"
