"""Chat and instruction tuning of a GPT."""

from megalith.train.config.registry import CommandOption, TaskContents

CONTENTS = TaskContents(
    settings="settings:ChatData",
    task="task:ChatTask",
    test_jobs=["test:ChatTest"],
    predict_jobs=["predict:ChatPrediction", "predict:PromptCompletion"],
    predict_options=[
        CommandOption(
            "chat", "Answer each input as a user's message, by the tokenizer's chat template.", bool
        ),
        CommandOption("system", "The system message of each chat. It implies --chat.", metavar="TEXT"),
    ],
)
