"""Writes a one-file .nemo archive in NeMo 1.x's layout and key names."""

import hashlib
import io
import os
import re
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import yaml

from .._common.atomic import replacing
from ..architectures.bert import Bert, encoder_departures
from ..config import BertConfig, GptConfig, ModelConfig, T5Config
from ..config.limits import departures, unusual
from ..errors import ModelError
from ..tensors.accounting import tracked, warn_if_left_out
from ..tensors.lazy import LazyWeights, Tensors, as_lazy
from ..tensors.renaming import Rules, rename, zeros
from .bert_lm import head_names
from .checkpoints import NEMO_CONFIG, NEMO_WEIGHTS
from .megatron_configs import ACTIVATIONS, KEYS, KEYS_BY_POSITIONS, OWN_KEY, POSITIONS
from .torch_files import write_torch_file

if TYPE_CHECKING:
    from torch import Tensor


_CLASSES = "nemo.collections.nlp.models.language_modeling"
_TARGETS = {
    "bert": "megatron_bert_model.MegatronBertModel",
    "gpt": "megatron_gpt_model.MegatronGPTModel",
    "t5": "megatron_t5_model.MegatronT5Model",
}
_BLOCKS: Rules = [
    (r"\.attention_norm", ".input_layernorm"),
    (r"\.(cross_attention|mlp)_norm", ".post_attention_layernorm"),
    (r"\.attention\.", ".self_attention."),
    (r"\.cross_attention\.", ".inter_attention."),
    (r"\.qkv\.", ".query_key_value."),
    (r"attention\.output", "attention.dense"),
    (r"mlp\.down", "mlp.dense_4h_to_h"),
    (r"mlp\.(gate|up)", "mlp.dense_h_to_4h"),
    (r"coder\.blocks\.", "coder.layers."),
    (r"coder\.norm", "coder.final_layernorm"),
]
_ONE_STACK: Rules = [
    (r"^pooler\.", None),  # NeMo builds a pooler only together with a sentence head.
    *_BLOCKS,
    (r"^embedding", "language_model.embedding.word_embeddings"),
    (r"^type_embedding", "language_model.embedding.tokentype_embeddings"),
    (r"^\w+\.position_embedding", "language_model.embedding.position_embeddings"),
    (r"^(en|de)coder", "language_model.encoder"),
    (r"^token_head\.layers\.0", "lm_head.dense"),
    (r"^token_head\.norm", "lm_head.layernorm"),
    (r"^token_head\.vocabulary", "lm_head"),
    (r"^token_head", "language_model.output_layer"),
    (r"^sentence_head\.layers\.0", "language_model.pooler.dense"),
    (r"^sentence_head\.layers\.1", "binary_head"),
    (r"^", "model."),
]
_T5: Rules = [
    (r"^(decoder.*)mlp_norm", r"\1post_inter_attention_layernorm"),
    *_BLOCKS,
    (r"^embedding", "encoder_embedding.word_embeddings"),
    (r"\.position_embedding", "_embedding.position_embeddings"),
    (r"\.relative_bias", "_relative_position_embedding.relative_position_embedding"),
    (r"^(encoder|decoder)\.", r"enc_dec_model.\1.model."),
    (r"^token_head", "tokens_head"),
    (r"^", "enc_dec_model."),
]


def nemo_problem(config: ModelConfig) -> str | None:
    """Returns why NeMo 1.x cannot express the model, or None if it can."""
    if _is_bert_lm(config):
        found = encoder_departures(config) + departures(config, tie_embeddings=True, activation="gelu")
        found += ["it has no masked-token head"] * (not dict(config)["token_head_layers"])
    else:
        found = departures(
            config, norm_position="pre", norm=("layernorm", "rmsnorm"), kv_heads=config.num_heads
        )
        if _activation(config) is None:
            found.append(f"activation is {config.activation}, {'with' if config.gated else 'without'} a gate")
        if isinstance(config, GptConfig):
            found += departures(config, positions=("learned", "rotary", "alibi"))
        elif isinstance(config, T5Config):
            found += departures(config, scale_output=False, positions=("learned", "relative"))
        else:
            found += departures(config, positions="learned", norm="layernorm", gated=False)
            found += departures(config, activation=("gelu", "gelu_tanh"))
            found += departures(
                config, bias=True, scale_attention=True, tie_embeddings=True, token_head_layers=1
            )
            found += departures(config, sentence_head_layers=(0, 2))
            found += departures(config, token_types=2 if config.sentence_head_layers else 0)
    found += unusual(config, *["scale_by_layer"] * (config.family != "bert"))
    return f"NeMo 1.x has no such {config.family.upper()}: {'; '.join(found)}" if found else None


def save_nemo_model(
    config: ModelConfig,
    weights: Mapping[str, "Tensor"],
    path: str | os.PathLike[str],
    files: Mapping[str, bytes] | None = None,
    tokenizer: Mapping[str, Any] | None = None,
) -> None:
    """Writes a .nemo archive with `files` packed in it, replacing any earlier one atomically.

    `tokenizer` is that section of NeMo's config. It may refer to the files by their names.
    """
    from ..families.loading import check_weights  # This imports torch.

    if problem := nemo_problem(config):
        raise ModelError(problem)
    tensors = tracked(as_lazy(weights))
    check_weights(config, LazyWeights(tensors))
    files = files or {}
    packed = {name: f"{hashlib.blake2b(files[name], digest_size=16).hexdigest()}_{name}" for name in files}
    tokenizer = {
        **dict.fromkeys(("library", "type", "model", "vocab_file", "merge_file")),
        **(tokenizer or {}),
    }
    tokenizer = {
        key: f"nemo:{packed[value]}" if value in packed else value for key, value in tokenizer.items()
    }
    if isinstance(config, BertConfig) and _is_bert_lm(config):
        settings, renamed = _bert_lm_settings(config, tokenizer), _bert_lm_tensors(config, tensors)
    else:
        settings, renamed = _settings(config, tokenizer), _tensors(config, tensors)
    members = {packed[name]: content for name, content in files.items()}
    members[NEMO_CONFIG] = yaml.safe_dump({**settings, "nemo_version": "1.16.0"}, sort_keys=False).encode()
    _write_archive(Path(path), members, renamed)
    warn_if_left_out(tensors, renamed, "This model's class in NeMo")


def _is_bert_lm(config: ModelConfig) -> bool:
    return isinstance(config, BertConfig) and config.norm_position == "post"


def _activation(config: ModelConfig) -> str | None:
    """Returns NeMo's name for the MLP's activation and gate, or None if it has none."""
    wanted = config.activation.removesuffix("_tanh"), config.gated
    return next((name for name, meaning in ACTIVATIONS.items() if meaning == wanted), None)


def _settings(config: ModelConfig, tokenizer: dict[str, Any]) -> dict[str, Any]:
    """Returns the model_config.yaml of one of NeMo's Megatron models."""
    approximate = config.activation == "gelu_tanh"
    stack = {
        **{
            key: getattr(config, field) for key, field in (KEYS | KEYS_BY_POSITIONS[config.positions]).items()
        },
        "ffn_hidden_size": config.ffn_width,
        "position_embedding_type": next(key for key, kind in POSITIONS.items() if kind == config.positions),
        "normalization": config.norm,
        "activation": _activation(config),
        # NeMo's fused kernels need biases.
        "bias_activation_fusion": approximate and config.bias,
        "openai_gelu": approximate and not config.bias,
        "bias_dropout_add_fusion": config.bias,
        "masked_softmax_fusion": not config.has_position_bias,
        "apply_query_key_layer_scaling": config.scale_by_layer,
        "transformer_block_type": "pre_ln",
    }
    settings = {
        "target": f"{_CLASSES}.{_TARGETS[config.family]}",
        "tokenizer": tokenizer,
        # NeMo rounds the tokenizer's size up to this, and so builds exactly the rows that there are.
        "make_vocab_size_divisible_by": config.vocab_size,
        "override_vocab_size": config.vocab_size,
        **dict.fromkeys(("max_position_embeddings", "encoder_seq_length"), config.max_positions),
        **dict.fromkeys(("tensor_model_parallel_size", "pipeline_model_parallel_size"), 1),
        **dict.fromkeys(("micro_batch_size", "global_batch_size"), 1),
        "precision": 32,
        "data": {},
        "optim": {"name": "fused_adam"},
    }
    if isinstance(config, BertConfig):
        return (
            settings
            | stack
            | {"bert_binary_head": bool(config.sentence_head_layers), "bias_gelu_fusion": approximate}
        )
    if isinstance(config, GptConfig):
        return settings | stack | {"share_embeddings_and_output_weights": config.tie_embeddings}
    stack |= {"arch": "transformer", "relative_position_bias_self_attention_only": True}
    return settings | {
        "encoder": stack,
        "decoder": stack | {"num_layers": config.decoder_layers},
        "seq_length": config.max_positions,
        # NeMo would share the table of positions too, and ours differ between the stacks.
        "share_token_embeddings": config.positions != "learned" or config.share_positions,
        "share_decoder_tokens_head_embeddings": config.tie_embeddings,
        "tokens_head_bias": config.output_bias,
        OWN_KEY: {"decoder_start_id": config.decoder_start_id, "final_dropout": config.final_dropout},
    }


def _tensors(config: ModelConfig, tensors: Tensors) -> Tensors:
    """Returns the weights under the names of NeMo's Megatron models."""
    gating: Rules = [(r"mlp\.up", "mlp.dense_h_to_4h_2")] if config.gated else []
    if not isinstance(config, T5Config):
        return rename(tensors, [*gating, *_ONE_STACK])
    both = {**tensors, "decoder_embedding.word_embeddings.weight": tensors["embedding.weight"]}
    if config.share_positions:
        both["decoder.position_embedding.weight"] = tensors["encoder.position_embedding.weight"]
    return rename(both, [*gating, *_T5])


def _bert_lm_settings(config: BertConfig, tokenizer: dict[str, Any]) -> dict[str, Any]:
    """Returns the model_config.yaml of NeMo's BERTLMModel."""
    name = "bert-base-cased" if tokenizer["type"] == "BertWordPieceCase" else "bert-base-uncased"
    vocabulary = tokenizer["vocab_file"]
    return {
        "target": f"{_CLASSES}.bert_lm_model.BERTLMModel",
        "tokenizer": vocabulary
        and {
            "tokenizer_name": name,
            "vocab_file": vocabulary,
            "tokenizer_model": None,
            "special_tokens": None,
        },
        "language_model": {
            "pretrained_model_name": name,
            "lm_checkpoint": None,
            "config_file": None,
            "config": Bert().to_settings(config),
        },
        "only_mlm_loss": not config.sentence_head_layers,
        "num_tok_classification_layers": config.token_head_layers,
        "num_seq_classification_layers": config.sentence_head_layers or 2,
    }


def _bert_lm_tensors(config: BertConfig, tensors: Tensors) -> Tensors:
    """Returns the weights under the names of NeMo's BERTLMModel."""
    tied = {**tensors, "token_head.vocabulary.weight": tensors["embedding.weight"]}
    heads = [(rf"^{re.escape(ours)}\.", f"{theirs}.") for ours, theirs in head_names(config).items()]
    width = config.hidden_size
    # NeMo's encoder always has a pooler, though nothing reads it.
    pooler = {"bert.pooler.dense.weight": zeros(width, width), "bert.pooler.dense.bias": zeros(width)}
    return rename(pooler | Bert().export(config, rename(tied, heads)), [(r"^bert\.", "bert_model.")])


def _write_archive(path: Path, members: Mapping[str, bytes], tensors: Tensors) -> None:
    """Writes a tar archive of these files and the weights."""

    def add(name: str, stream: IO[bytes]) -> None:
        """Adds a stream's whole content to the archive under that name."""
        member = tarfile.TarInfo(f"./{name}")
        member.size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        archive.addfile(member, stream)

    try:
        # A tar member's size comes before its content, so the weights are first written on their own.
        with replacing(path) as draft, tempfile.TemporaryFile(dir=draft.parent) as state:
            write_torch_file(LazyWeights(tensors), state)
            with tarfile.open(draft, mode="w") as archive:
                for name, content in members.items():
                    add(name, io.BytesIO(content))
                add(NEMO_WEIGHTS, state)
    except OSError as error:
        raise ModelError(f"cannot write {path} ({error.strerror}); check the path and the disk") from None
