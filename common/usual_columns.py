"""The names that published datasets give their columns, in the order in which they are looked for.

Training reads these columns by default, and `megalith eval` finds the references and inputs of the same files by them.
"""

# Classes and numbers. Our own name comes first, and then GLUE's.
TEXT = ("text", "sentence", "sentence1", "premise", "question1", "#1 String", "text_a", "text1", "input")
TEXT_PAIR = ("text_pair", "sentence2", "hypothesis", "question2", "#2 String", "text_b", "text2")
LABEL = ("label", "labels", "gold_label", "is_duplicate", "Quality", "score")
LABEL_NAME = ("label_text", "label_name")  # It has the name of the class whose number is the label.

# Tagging.
TOKENS = ("tokens", "words", "text", "sentence")
TAGS = ("tags", "ner_tags", "labels", "ner")

# Answers that are spans of a context.
ANSWERS = ("answers", "answer", "answer_text")

# Chats.
MESSAGES = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "instruction", "question", "input")
RESPONSE = ("response", "completion", "output", "answer")

# Pairs of texts.
SOURCE = ("source", "src")
TARGET = ("target", "tgt")
