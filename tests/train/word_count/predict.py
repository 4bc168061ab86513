from megalith.indexed_data import read_lines
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.predict_job import PredictJob
from tests.train.word_count.data import Lines


class WordCountPrediction(PredictJob):
    result_key = "words"

    @classmethod
    def offer(cls, model, options):
        return Offer(Match.UNIQUE, "a word counter", ["decimals"]) if "counts" in model.identity else None

    def read(self, file, columns, header):
        return read_lines(file)

    def predict(self, inputs, runner, decoding):
        guesses, decimals = (
            Lines(inputs, self.model.tokenizer).guesses(runner),
            self.options.get("decimals", 6),
        )
        return [
            {"input": text, "words": round(guess, decimals)}
            for text, guess in zip(inputs, guesses, strict=True)
        ]
