"""Pretraining BERT, GPT or T5 on .bin/.idx datasets, and what such a model can do as it is."""

from megalith.train.config.registry import CommandOption, TaskContents

CONTENTS = TaskContents(
    settings="settings:IndexedData",
    task="task:PretrainingTask",
    test_jobs=["perplexity:PerplexityTest", "last_word:LastWordTest", "masked_tokens:MaskedTokenTest"],
    predict_jobs=["predict:TextContinuation", "predict:MaskFilling"],
    test_options=[
        CommandOption(
            "window",
            "The tokens of a text that are read at once.  [default: the limit, up to 2048; for an encoder, 512]",
            int,
            minimum=1,
        )
    ],
)
