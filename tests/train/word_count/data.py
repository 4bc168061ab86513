import numpy as np


class Lines:
    """Texts as a regression head's samples, each labelled with its number of words."""

    def __init__(self, texts, tokenizer):
        self.ids = [tokenizer.template(ids) for ids in tokenizer.encode_batch(texts)]
        self.counts = np.array([len(text.split()) for text in texts], np.float32)
        self.lengths = np.array([len(ids) for ids in self.ids])

    def __len__(self):
        return len(self.ids)

    def batch(self, indices):
        tokens = np.zeros((len(indices), self.lengths[indices].max()), np.int64)
        for row, index in enumerate(indices):
            tokens[row, : self.lengths[index]] = self.ids[index]
        return {
            "tokens": tokens,
            "token_types": np.zeros_like(tokens),
            "lengths": self.lengths[indices],
            "labels": self.counts[indices],
        }

    def guesses(self, runner):
        def guess(rows):
            inputs, _ = runner.prepare(self.batch(rows))
            return runner.model.predict(inputs)[:, 0].tolist()

        return runner.map_rows(guess, self.lengths)
