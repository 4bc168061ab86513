"""NeMo's supervised fine-tuning of a GPT, in full or with LoRA."""

import re
from dataclasses import replace
from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.nemo import engine, pretraining, t5_pairs
from megalith.train.dialects.option import (
    NOTE,
    Dialect,
    Given,
    Option,
    converts,
    no_effect,
    pick,
    refused,
    replacing,
    sets,
    switch,
    under,
    when,
    with_switch,
)
from megalith.train.errors import TrainError

_TRAIN = "model.data.train_ds"
_CALLBACK = "exp_manager.checkpoint_callback_params"
_PLACEHOLDER = re.compile(r"\{([\w. -]+)\}")  # A column in NeMo's prompt template.
_LORA_SCHEMES = ("lora", "qlora")
_LORA = "model.peft.lora_tuning"
_MODULES = {
    "attention_qkv": ["attention_qkv"],
    "attention_dense": ["attention_output"],
    "mlp_fc1": ["mlp_in"],
    "mlp_fc2": ["mlp_out"],
    "attention": ["attention"],
    "mlp": ["mlp"],
    "all": ["attention", "mlp"],
}


def _template(_: Any, given: Given) -> dict[str, Any]:
    """Returns the prompt template, given or built from the column keys. It must end with the answer."""
    answer = f"{{{given.get(f'{_TRAIN}.label_key', 'output')}}}"
    gap = "\n" if given.get(f"{_TRAIN}.separate_prompt_and_response_with_newline") else " "
    template = given.get(f"{_TRAIN}.prompt_template", f"{{{_context(given)}}}{gap}{answer}")
    if not str(template).endswith(answer):
        raise TrainError(
            f"{_TRAIN}.prompt_template must end with {answer}, the column in {_TRAIN}.label_key."
        )
    return {"data.prompt_template": template}


def _context(given: Given) -> str:
    return str(given.get(f"{_TRAIN}.context_key", "input"))


def _cut_columns(value: Any, given: Given) -> dict[str, Any]:
    """Translates the comma-separated fields that may be truncated into the template's column names."""
    columns = _PLACEHOLDER.findall(_template(None, given)["data.prompt_template"])
    # Before 1.21 these two stood for the first and the last column.
    older = {"context": columns[0], "answer": columns[-1]}
    names = (name.strip() for name in str(value).split(","))
    return {"data.cut_columns": [name if name in columns else older.get(name, name) for name in names]}


def _separator(value: Any, given: Given) -> dict[str, Any]:
    return {"data.sep_id": given.get("model.sep_id", 49704) if rules.truth(value) else None}


_FORMAT = [
    *(
        sets(key, "data.prompt_template", _template)
        for key in ("prompt_template", "label_key", "context_key")
    ),
    switch(sets("separate_prompt_and_response_with_newline", "data.prompt_template", _template)),
    sets("truncation_field", "data.cut_columns", _cut_columns),
    sets("truncation_method", "data.cut"),
    sets("add_bos", "data.add_bos"),
    sets("add_eos", "data.add_eos"),
    switch(sets("add_sep", "data.sep_id", _separator)),
]
_READING = [
    *refused("packed_sequence", "Its files are pickled; give the JSON Lines, with megalith.data.pack=true."),
    *no_effect(
        "min_seq_length pad_to_max_length ceil_to_power_2 packed_sequence_return_cu_seqlen",
        "Padding is never computed on.",
    ),
    *no_effect(
        "memmap_workers index_mapping_dir hf_dataset", "The rows are tokenized in memory, and need no index."
    ),
    *no_effect("global_sample_mapping", "The rows are shuffled epoch by epoch."),
]


def _as_in_training(row: Option) -> Option:
    """Returns the row of a validation or test key that must have the same value as in training."""
    key = f"{_TRAIN}.{row.key}"

    def rule(value: Any, given: Given) -> dict[str, Any]:
        """Refuses a value that differs from the training set's."""
        if value != given.get(key, value):
            raise ValueError(f"one format serves the whole run, and {key} is {given[key]!r}")
        return {}

    return replace(row, rule=rule, fields=(), note="It must be as in training.")


def _scored(part: str) -> list[Option]:
    """Returns the rows of the validation or the test set."""
    section = f"model.data.{part}_ds"
    rows = [
        sets("file_names", f"data.{part}.files"),
        sets("max_seq_length", f"data.{part}.max_length"),
        sets("tokens_to_generate", f"data.{part}.max_new_tokens"),
        *t5_pairs.scored_set(part),
    ]
    decoding = [row for row in rows if row.key.startswith(("metric.", "tokens_", "write_", "output_"))]
    decoding = when(
        lambda given: given.get(f"{section}.metric.name", "loss") != "loss",
        "With the loss as the metric, nothing is decoded.",
        decoding,
    )
    rows = [*replacing(rows, *decoding), *map(_as_in_training, _FORMAT), *_READING]
    return under(section, with_switch(f"{section}.file_names", rows))


def _scheme(value: Any, _: Given) -> dict[str, Any]:
    """Translates `peft_scheme` into LoRA's settings with NeMo's defaults, and refuses other schemes."""
    if str(value).lower() == "none":
        return {}
    if value not in _LORA_SCHEMES:
        raise ValueError("only LoRA is built; add model.peft.peft_scheme=lora to the command")
    lora = {"lora.rank": 32, "lora.alpha": 32, "lora.targets": ["attention_qkv"], "lora.init": "xavier"}
    note = "qlora runs as lora: its 4-bit base weights only save memory."
    return lora | ({NOTE: note} if value == "qlora" else {})


def _dropout(_: Any, given: Given) -> dict[str, Any]:
    """Translates LoRA's dropout, and whether it applies to the adapter's input or its output."""
    if not (rate := given.get(f"{_LORA}.adapter_dropout")):
        return {}
    place = pick(given.get(f"{_LORA}.dropout_position", "post"), {"pre": "input", "post": "output"})
    return {"lora.dropout": rate, "lora.dropout_on": place}


def _targets(modules: Any) -> list[str]:
    """Returns our LoRA targets for one or several of NeMo's module names."""
    return [
        one for name in (modules if isinstance(modules, list) else [modules]) for one in pick(name, _MODULES)
    ]


PEFT = [
    sets(
        "peft_scheme",
        "lora.rank",
        _scheme,
        "lora, qlora (not quantised here), or none to train every weight.",
    ),
    *refused(
        "restore_from_path restore_from_ckpt.* restore_from_ckpt_name",
        "NeMo's adapter files cannot be read; merge the adapter there first.",
    ),
    *when(
        lambda given: given.get("model.peft.peft_scheme") in _LORA_SCHEMES,
        "It is read only with the lora scheme.",
        under(
            "lora_tuning",
            [
                sets(
                    "adapter_dim",
                    "lora.rank lora.alpha",
                    lambda rank, _: {"lora.rank": rank, "lora.alpha": rank},
                ),
                sets("alpha", "lora.alpha"),
                *(
                    sets(key, "lora.dropout lora.dropout_on", _dropout)
                    for key in ("adapter_dropout", "dropout_position")
                ),
                converts("target_modules", "lora.targets", _targets, f"Any of {', '.join(_MODULES)}."),
                sets("column_init_method", "lora.init"),
                *refused("row_init_method", "An update starts at zero; use zero.", ("zero",)),
                *refused("variant", "Q, K and V share one update; use nemo.", ("nemo",)),
                *refused(
                    "layer_selection weight_tying position_embedding_strategy",
                    "Every layer gets an update of its own; remove it.",
                ),
                *no_effect("a2a_experimental", rules.TOGETHER),
            ],
        ),
    ),
    *no_effect(
        "adapter_tuning.* p_tuning.* ia3_tuning.* selective_tuning.*", "Only other schemes than lora read it."
    ),
]


def _with_our_loss_name(text: Any) -> str:
    """Replaces NeMo's validation_loss in a text by val_loss, as a run logs it."""
    return re.sub(r"\bvalidation_loss\b", "val_loss", str(text))


def _mode(value: Any, given: Given) -> dict[str, Any]:
    """Translates the checkpoint mode. NeMo's own file maximises a loss, so that is turned to min, with a note."""
    if value == "max" and _with_our_loss_name(given.get(f"{_CALLBACK}.monitor", "val_loss")) == "val_loss":
        note = f"{_CALLBACK}.mode is max, as in NeMo's own file, but the lowest losses are kept."
        return {"checkpoint.mode": "min", NOTE: note}
    return {"checkpoint.mode": value}


def _decodes(given: Given) -> bool:
    """Returns whether validation or the test has a metric that needs generated text."""
    return any(
        given.get(f"model.data.{part}_ds.metric.name", "loss") != "loss" for part in ("validation", "test")
    )


def within_positions(values: Given) -> dict[str, Any]:
    """Returns the lengths lowered to the model's position limit, as NeMo lowers them."""
    limit = values.get("model.max_positions")
    lengths = {
        field: n for field, n in values.items() if field.endswith(".max_length") and isinstance(n, int)
    }
    if factor := values.get("model.rotary_interpolation"):
        limit = limit and max(limit, min(max(lengths.values(), default=0), int(limit * factor)))
    return (
        {"model.max_positions": limit, **{field: min(n, limit) for field, n in lengths.items()}}
        if limit
        else {}
    )


GPT = Dialect(
    "NeMo's GPT fine-tuning",
    [
        *under(
            "model",
            [sets("micro_batch_size", "batch.micro_size"), sets("global_batch_size", "batch.global_size")],
        ),
        *replacing(
            t5_pairs.COMMON,
            *pretraining.BY_STEPS,
            converts(f"{_CALLBACK}.monitor", "checkpoint.monitor", _with_our_loss_name),
            converts(f"{_CALLBACK}.filename", "checkpoint.name", _with_our_loss_name),
            sets(f"{_CALLBACK}.mode", "checkpoint.mode", _mode, "For a loss it is always min."),
        ),
        *under(
            "model",
            [
                sets("answer_only_loss", "data.answers_only"),
                sets("seq_len_interpolation_factor", "model.rotary_interpolation"),
                sets("rotary_base", "model.rotary_base"),
                *with_switch(f"{_TRAIN}.add_sep", [sets("sep_id", "data.sep_id")]),
                *no_effect(
                    "save_nemo_on_validation_end",
                    f"NeMo does not read it; {_CALLBACK}.always_save_nemo does that.",
                ),
                *no_effect(
                    "use_flash_attention bias_activation_fusion bias_dropout_add_fusion masked_softmax_fusion "
                    "apply_query_key_layer_scaling mcore_gpt",
                    rules.FUSED_BY_TORCH,
                ),
                *refused(
                    "data.chat",
                    "NeMo's turn markers are not built. Leave it out and set "
                    "megalith.data.prompt_template=null: such rows are read, and rendered by the tokenizer's "
                    "template or by megalith.data.chat_template.",
                ),
                *no_effect("data.chat_prompt_tokens.*", "It is read only with model.data.chat."),
                *no_effect("test_ds.*", "NeMo reads only model.data.test_ds."),
                *under("peft", PEFT),
            ],
        ),
        *under(
            _TRAIN,
            [
                sets("file_names", "data.train.files"),
                sets("max_seq_length", "data.max_length"),
                sets("concat_sampling_probabilities", "data.probabilities"),
                *_FORMAT,
                *_READING,
            ],
        ),
        *_scored("validation"),
        *_scored("test"),
        *when(
            _decodes,
            "It is read only with a metric that decodes.",
            refused("inference.greedy", "Answers are decoded greedily; set it to true.", (True,)),
        ),
        *no_effect("inference.*", "Greedy decoding does not read it."),
    ],
    {
        **engine.DEFAULTS,
        "model.family": "gpt",
        "data.kind": "chat",
        "data.prompt_template": "{input} {output}",
        "data.drop_last": True,
    },
    for_model=within_positions,
)
