"""NeMo's file for training a Megatron BERT as an embedding model, megatron_bert_embedding_config.yaml."""

from megalith.train.dialects import rules
from megalith.train.dialects.nemo import pretraining
from megalith.train.dialects.option import (
    Dialect,
    chooses,
    converts,
    no_effect,
    refused,
    replacing,
    sets,
    under,
)

_PRETRAINING_DATA = (
    "index_mapping_dir data_impl splits_string skip_warmup reset_position_ids reset_attention_mask eod_mask_loss "
    "masked_lm_prob short_seq_prob data_prefix"
)
_NEGATIVES = "Each row's first so many are used, where NeMo draws that many at random."

_OWN = [
    sets("encoder_seq_length", "data.max_length"),
    sets("softmax_temp", "data.temperature"),
    sets(
        "hard_negatives_to_train",
        "data.hard_negatives",
        note="model.data.hard_negatives_to_train wins over it.",
    ),
    *refused(
        "global_inbatch_negatives",
        "The negatives are always those of the whole global batch, so that no layout changes the result; set it to "
        "true.",
        (True,),
    ),
    *no_effect("backprop_type", "The gradient is always that of the whole batch's loss."),
    *refused("label_smoothing", "The loss is plain cross-entropy; remove it."),
    converts("bert_binary_head", "model.token_types", lambda value: 2 * rules.truth(value)),
    *no_effect(
        "add_lm_head add_pooler", "The vector is the mean of the tokens' states, and needs no other head."
    ),
    *no_effect("seq_length data.seq_length", "NeMo cuts the texts to model.encoder_seq_length."),
    *under(
        "data",
        [
            sets("data_train", "data.train.files"),
            sets("data_validation", "data.validation.files"),
            sets("hard_negatives_to_train", "data.hard_negatives", note=_NEGATIVES),
            sets("num_workers", "data.workers"),
            chooses("dataloader_type", "data.shuffle", {"single": False, "cyclic": True}),
            *no_effect(_PRETRAINING_DATA, "Only pretraining reads it."),
            *no_effect(
                "data_test.*", "Write vectors with `megalith predict`, and score them with `megalith test`."
            ),
        ],
    ),
    sets("drop_last", "data.drop_last"),
]

BERT = Dialect(
    "NeMo's Megatron BERT embedding",
    replacing(
        [row for row in pretraining.BERT.options if not row.key.startswith("model.data.")],
        *under("model", _OWN),
    ),
    {
        **pretraining.BERT.defaults,
        "data.kind": "embedding",
        "model.norm_position": "post",
        "data.pooling": "mean",
        "data.normalize": True,
        "data.query_prompt": "query: ",
        "data.document_prompt": "passage: ",
        "data.hard_negatives": 4,
        "data.share_negatives": False,
    },
    lambda _: "2.0",
)
