"""The model of the language-model benchmarks: SmolLM2-135M, or random weights of its shape where it cannot be had."""

import random
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = [f"w{number}" for number in range(49148)]
TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant {% endif %}"
)


def smollm2(folder: Path, data: Path) -> tuple[str, bool]:
    """Returns the published model and True if it and the data are there, and otherwise a stand-in in the folder."""
    from megalith.models import ModelError, read_config

    try:
        if data.exists() and read_config(MODEL):
            return MODEL, True
    except (OSError, ModelError):
        pass
    write_stand_in(folder / "model")
    return str(folder / "model"), False


def write_stand_in(folder: Path) -> None:
    """Writes random weights of SmolLM2-135M's shape, with a tokenizer that has a token for each of `WORDS`."""
    import tokenizers
    import transformers

    words = ["<s>", "</s>", "user", "assistant", *WORDS]
    engine = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0")
    )
    engine.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=engine, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": len(words)}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, eos_token_id=1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def random_text(rng: random.Random, least: int, spread: float) -> str:
    """Returns at least so many of the stand-in's words, and a log-normal number more, up to 1,000."""
    return " ".join(rng.choices(WORDS, k=least + min(1000, int(rng.lognormvariate(spread, 1.1)))))
