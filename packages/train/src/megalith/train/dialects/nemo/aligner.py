"""NeMo-Aligner's files for DPO (gpt_dpo.yaml) and for reward models (training_rm.yaml)."""

from dataclasses import replace
from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.nemo import engine, trainer, tuning
from megalith.train.dialects.option import (
    Dialect,
    Given,
    Option,
    chooses,
    converts,
    no_effect,
    refused,
    replacing,
    sets,
    under,
    when,
)

_FILES = "model.data.data_prefix"


def _as_files(value: Any) -> list[Any]:
    """Returns one file or several as a list, and refuses blend weights among them."""
    entries = value if isinstance(value, list) else [value]
    if any(str(entry).replace(".", "", 1).isdecimal() for entry in entries):
        raise ValueError("list the files without weights; each is read once in an epoch")
    return entries


def _validation_files(_: Any, given: Given) -> dict[str, Any]:
    """Translates `validation` and any further sets whose keys start with that word."""
    sets_by_key = {
        key: _as_files(value) for key, value in given.items() if key.startswith(f"{_FILES}.validation")
    }
    files = [file for entries in sets_by_key.values() for file in entries]
    is_named = len(files) == len(sets_by_key) > 1
    names = [key.removeprefix(f"{_FILES}.") for key in sets_by_key] if is_named else None
    return {"data.validation.files": files, "data.validation.names": names} if files else {}


def _schedule(section: str) -> list[Option]:
    """Returns the rows of `trainer.dpo` or `trainer.rm`, which mean what Lightning's keys of the same names do."""
    names = "max_epochs max_steps val_check_interval limit_val_batches limit_train_batches gradient_clip_val"
    by_key = {row.key: row for row in trainer.OPTIONS}
    rows = [replace(by_key[f"trainer.{name}"], key=name) for name in names.split()]
    return under(section, [*rows, converts("save_interval", "checkpoint.every", lambda value: value or None)])


def _fitted_length(values: Given) -> dict[str, Any]:
    """Returns the length, which is the model's own unless it is set, within the model's positions."""
    return tuning.within_positions({"data.max_length": values.get("model.max_positions"), **values})


_DATA = [
    converts("data_prefix.train", "data.train.files", _as_files),
    sets("data_prefix.validation*", "data.validation.files data.validation.names", _validation_files),
    *no_effect("data_prefix.test", "Aligner never evaluates it; `megalith test` scores such a file."),
    *refused(
        "data_prefix",
        f'No file is split here; give "{_FILES}={{train: [train.jsonl], validation: [valid.jsonl]}}".',
    ),
    *no_effect("splits_string", "It is not read where each part has files of its own."),
    *refused("data_impl", "Give the JSON Lines, which are tokenized and packed here.", ("json", "jsonl")),
    sets("seq_length", "data.max_length", note="Longer pairs are left out, and counted."),
    sets("append_eod", "data.add_eos"),
    sets("num_workers", "data.workers"),
    sets("index_mapping_dir", "data.cache_dir"),
    *refused("apply_ftfy", "Texts are read as they are; mend them first."),
    *refused(
        "chat_prompt_tokens.*",
        "NeMo's turn markers are not built. Write them into the prompts, or give megalith.data.chat_template.",
    ),
    *refused("reset_position_ids reset_attention_mask", "A prompt and its answer are one document."),
    *no_effect("eod_mask_loss", "Aligner's losses do not read that mask."),
    *no_effect("skip_warmup", "Only indexed datasets read it."),
    *no_effect("pad_length_to_multiple_of", "Padding is never computed on."),
]

_COMMON = [
    *trainer.OPTIONS,
    *engine.OPTIONS,
    sets("pretrained_checkpoint.restore_from_path", "init_from"),
    *no_effect("precision", "It only repeats trainer.precision."),
    *under(
        "model",
        [
            *engine.DROPOUT,
            sets("micro_batch_size", "batch.micro_size", note="It counts pairs."),
            sets("global_batch_size", "batch.global_size", note="It counts pairs."),
            sets("encoder_seq_length", "data.max_length", note="model.data.seq_length wins over it."),
            *no_effect(
                "max_position_embeddings", "The model keeps its positions, and the length is lowered to them."
            ),
            *no_effect("overwrite_base_config.*", "No data setting is taken from the pretrained model."),
            *no_effect(
                "mcore_gpt use_flash_attention bias_activation_fusion bias_dropout_add_fusion masked_softmax_fusion",
                rules.FUSED_BY_TORCH,
            ),
            *under("peft", tuning.PEFT),
            *under("data", _DATA),
        ],
    ),
]
_DEFAULTS = {
    **engine.DEFAULTS,
    "model.family": "gpt",
    "data.drop_last": True,
    "data.cut": "drop",
    "data.plain_text": True,
    "data.allow_special": True,
    "data.add_bos": False,
    "data.add_eos": False,
    "checkpoint.on_validation": False,
    "validation.sanity_batches": 0,
    "log.every": 1,
}

DPO = Dialect(
    "NeMo-Aligner's DPO",
    [
        *_COMMON,
        *_schedule("trainer.dpo"),
        *under(
            "model.dpo",
            [
                sets("ref_policy_kl_penalty", "data.beta"),
                chooses("preference_loss", "data.loss", {"dpo": "dpo", "ipo": "ipo"}),
                sets("preference_average_log_probs", "data.per_token"),
                sets("sft_loss_weight", "data.sft_weight"),
                *when(
                    lambda given: given.get("model.dpo.sft_loss_weight"),
                    "It is read only with an sft_loss_weight.",
                    [sets("sft_average_log_probs", "data.sft_per_token")],
                ),
                *refused(
                    "preference_loss_weight", "Use 1, and divide model.dpo.sft_loss_weight by it.", (1,)
                ),
                *no_effect("gt_reward_scale", "Only the rpo losses read it."),
                *no_effect(
                    "log_prob_forward_micro_batch_size", "The reference runs in training's micro-batches."
                ),
            ],
        ),
        *no_effect(
            "model.data.default_chosen_reward model.data.default_rejected_reward",
            "Only the rpo losses read it.",
        ),
    ],
    {**_DEFAULTS, "data.kind": "preference", "data.per_token": False},
    for_model=_fitted_length,
)

REWARD = Dialect(
    "NeMo-Aligner's reward model",
    [
        *replacing(
            _COMMON,
            *under(
                "exp_manager.checkpoint_callback_params",
                no_effect(
                    "save_nemo_on_train_end always_save_nemo",
                    "A reward model is written to model/, from which `megalith convert --to hf` makes a classifier.",
                ),
            ),
        ),
        *_schedule("trainer.rm"),
        sets("trainer.rm.train_random_sampler", "data.shuffle"),
        *refused("trainer.rm.val_random_sampler", "Validation starts from its first pair; set it to false."),
        *under(
            "model",
            [
                *refused(
                    "reward_model_type",
                    "For one attribute, train with data.kind=classification data.regression=true.",
                    ("binary_ranking",),
                ),
                *no_effect("regression.*", "It is read only with reward_model_type=regression."),
                *refused(
                    "output_sequence use_avg_pool", "The score is read at the last token; set it to false."
                ),
                *no_effect(
                    "force_head_dtype", "The head computes in the model's type, and gives its scores in fp32."
                ),
                *no_effect("share_embeddings_and_output_weights", "A reward model has no vocabulary head."),
                *no_effect("forward_micro_batch_size", "Only Aligner's inference server reads it."),
            ],
        ),
    ],
    {**_DEFAULTS, "data.kind": "reward"},
    for_model=_fitted_length,
)
