"""Chat and instruction tuning of a GPT."""
