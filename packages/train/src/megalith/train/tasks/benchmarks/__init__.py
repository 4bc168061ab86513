"""Benchmarks for a language model: multiple choice, and the tasks of lm-evaluation-harness. Nothing here trains."""

from megalith.train.config.registry import CommandOption, TaskContents

CONTENTS = TaskContents(
    test_jobs=["harness:HarnessTest", "multiple_choice:MultipleChoiceTest"],
    test_options=[
        CommandOption(
            "shots",
            "Multiple choice and --lm-eval: the solved examples before each question.",
            int,
            "N",
            minimum=0,
        ),
        CommandOption(
            "examples",
            "Multiple choice: the file whose first rows are the --shots.",
            str,
            "FILE",
            is_input_file=True,
        ),
        CommandOption(
            "lm_eval",
            "Run these tasks of lm-evaluation-harness, by name or YAML file, in place of --input.",
            metavar="TASK...",
            multiple=True,
        ),
        CommandOption(
            "include_path", "--lm-eval: folders of further tasks.", str, "FOLDER...", multiple=True
        ),
        CommandOption("limit", "--lm-eval: score only the first N rows of each task.", int, "N", minimum=1),
        CommandOption("chat", "--lm-eval: put the prompts into the tokenizer's chat template.", bool),
    ],
)
