"""An evaluation that decodes each row's last answer, and scores it against the file's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalith.eval import Scorer, write_predictions
from megalith.tokenize import Tokenizer
from megalith.train.extend.evaluation import Direction, Evaluation, Runner
from megalith.train.tasks.chat_encoding import ChatSet


@dataclass(frozen=True)
class Answering:
    scorer: Scorer
    tokenizer: Tokenizer
    end_ids: Sequence[int]
    max_new_tokens: int
    predictions_file: Path | None


class Answered(Evaluation):
    def __init__(self, chats: ChatSet, name: str | None, answering: Answering, **choice: Any) -> None:
        super().__init__(chats.examples, name, **choice)
        self._chats, self._answering, scorer = chats, answering, answering.scorer
        better: Direction = "max" if scorer.higher_is_better else "min"
        unknown: dict[str, Direction] = {"unknown_predictions": "min"} if scorer.counts_unknown else {}
        self.metrics = dict.fromkeys(scorer.keys, better) | unknown | {scorer.name: better}

    def score(self, runner: Runner) -> dict[str, float]:
        how, rows = self._answering, self.indices.tolist()
        prompts, labels = (
            [self._chats.prompts[row] for row in rows],
            [self._chats.references[row] for row in rows],
        )
        outputs = runner.generate(
            prompts, eos_id=how.end_ids, max_new_tokens=how.max_new_tokens, batch_size=self.micro_size
        )

        def judge() -> dict[str, float]:
            predictions = [how.tokenizer.decode(ids).strip() for ids in outputs]
            if how.predictions_file:
                inputs = [how.tokenizer.decode(ids, skip_special=False) for ids in prompts]
                write_predictions(how.predictions_file, inputs, predictions, labels)
            found = how.scorer.score(predictions, labels)
            found[how.scorer.name] = found[
                how.scorer.keys[-1]
            ]  # So that validation_<metric name> always exists.
            return {key: found[key] for key in self.metrics}

        return runner.once(judge)
