"""Pretraining BERT, GPT or T5 on .bin/.idx datasets, and what such a model can do as it is."""

from megalith.train.config.registry import CommandOption, TaskContents

CONTENTS = TaskContents(
    settings="settings:IndexedData",
    task="task:PretrainingTask",
    test_jobs=["perplexity:PerplexityTest", "last_word:LastWordTest"],
    predict_jobs=["predict:TextContinuation", "predict:MaskFilling"],
    test_options=[
        CommandOption(
            "window", "GPT: the tokens read at once.  [default: its limit, up to 2048]", int, minimum=1
        )
    ],
)
