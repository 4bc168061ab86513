"""Loads the pretrained weights that a run starts from, and checks that the run's settings suit them."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from megalith import models
from megalith.models import HeadConfig, LazyTensor, LazyWeights, ModelConfig
from megalith.parallel import Peers
from megalith.train.checkpoint.pretrained import Pretrained, starting_model
from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError, raise_all
from megalith.train.interfaces.task import Task

logger = logging.getLogger("megalith.train")

# These leave the weights' shapes and meaning alone.
FREE_MODEL_FIELDS = (
    "dropout",
    "init_std",
    "scaled_init",
    "balance_weight",
    "capacity_factor",
    "end_ids",
    "zero_init",
    "z_loss",
    "z_weight",
    "bias_rate",
    "hf_type",
)
# A pretrained encoder may come without these, or with ones that this run does not use.
_OPTIONAL_WEIGHTS = {"bert": ("token_head.", "sentence_head.", "pooler.", "head."), "gpt": ("head.",)}
_NEW_ROW_SPREAD = 0.1


def check_start(config: RunConfig, model: ModelConfig, task: Task) -> dict[str, Any]:
    """Raises unless `init_from` suits the run. Returns what it gives the model fields that a resume may change."""
    source = starting_model(config)
    own, wanted = (flatten(one.model_dump(mode="json"), "model.") for one in (source.config(), model))
    optional = _OPTIONAL_WEIGHTS.get(model.family, ())
    try:
        random = models.initial_weights(model, seed=config.seed)
        weights = _pretrained_weights(source, model, task, random.tensors)
        fresh = models.check_weights(model, weights, fresh=optional)
    except models.ModelError as error:
        changed = [
            field
            for field in own
            if wanted.get(field) != own[field]
            and not (field.endswith(FREE_MODEL_FIELDS) or field.startswith("model.head."))
        ]
        if "model.head.kind" in own and not changed and "missing: token_head." in str(error):
            raise TrainError(
                f"`init_from` is {config.init_from}, whose {own['model.head.kind']} head has replaced the layer that "
                "predicts tokens. Name the language model that it was tuned from."
            ) from error
        settings = "".join(
            f"\n  `{field}` is {wanted.get(field)}, and there {own[field]}" for field in changed
        )
        raise TrainError(f"`init_from` is {config.init_from}: {error}{settings}") from error

    problems, adjusted = _tokenizer_problems(source, config, task), []
    unshaped = models.unshaped_settings(source.config()) | models.unshaped_settings(model)
    for field in (f"model.{name}" for name in unshaped if source.records_settings()):
        if (before := own.get(field)) == (now := wanted.get(field)):
            continue
        if _is_adjustment(field, before, now):
            adjusted.append(f"`{field}` is {now}, not {before}")
        else:
            problems.append(
                f"`{field}` is {now}, and the weights of {config.init_from} (`init_from`) mean nothing unless it is "
                f"{before}. Set it to that, or leave it out."
            )
    raise_all(problems)
    if fresh := [name for name in fresh if not name.startswith("head.")]:
        logger.warning(
            f"{config.init_from} lacks these weights for this task, so they start at random: {', '.join(fresh)}."
        )
    used = LazyWeights({name: tensor for name, tensor in weights.tensors.items() if name in random})
    if unused := source.left_out(used):
        logger.info(
            f"The run does not use these weights of {config.init_from}, and will not export them: {unused}."
        )
    if adjusted:
        logger.warning(f"The run's model is not quite that of {config.init_from}: {'; '.join(adjusted)}.")
    if statement := source.statement(model, with_tokenizer=config.tokenizer is None):
        logger.info(f"{statement} The run starts at step 0.")
    return {field: value for field, value in own.items() if field.endswith(FREE_MODEL_FIELDS)}


def starting_weights(
    config: RunConfig, model: ModelConfig, task: Task, ranks: Peers | None = None
) -> Mapping[str, Tensor]:
    """Returns the weights that `init_from` has for this model.

    All of `ranks` must call this, and they get those of the same step.
    """
    source, random = starting_model(config), models.initial_weights(model, seed=config.seed)
    if ranks:
        source.agree(ranks)
    return _pretrained_weights(source, model, task, random.tensors)


def with_new_tokens_trained(config: RunConfig, model: ModelConfig | None, task: Task) -> RunConfig:
    """Fills in `lora.embeddings`. A resumed run goes on as it began, since `init_from` may be gone."""
    if config.lora is None or config.lora.embeddings is not None:
        return config
    if task.resumed:
        trains = (task.resumed.config.get("lora") or {}).get("embeddings")
    else:
        trains = bool(model and config.init_from and _has_new_tokens(config, model, task)) or None
    return config.model_copy(update={"lora": config.lora.model_copy(update={"embeddings": trains})})


def _has_new_tokens(config: RunConfig, model: ModelConfig, task: Task) -> bool:
    """Returns whether the run has tokens that `init_from` has not learnt, even in spare rows of its embedding."""
    source = starting_model(config)
    if (model.vocab_size or 0) > (source.config().vocab_size or 0):
        return True
    learnt = source.find_tokenizer()
    return bool(learnt and task.tokenizer and task.tokenizer.vocab_size > learnt.vocab_size)


def _is_adjustment(field: str, before: Any, now: Any) -> bool:
    """Returns whether pretrained weights still work after this change of a setting.

    They do if it is a matter of rounding, a longer context, another window, or more or fewer experts for a token.
    """
    if field == "model.activation":
        return {before, now} == {"gelu", "gelu_tanh"}
    if field in ("model.rotary_base", "model.rotary_interpolation"):
        return bool(now > before)
    if field.startswith("model.rotary_scaling."):
        return now is not None and (before is None or field.endswith("factor"))
    return field in ("model.moe.top_k", "model.window") or (
        field == "model.norm_epsilon" and max(before, now) <= 1e-4
    )


def _tokenizer_problems(source: Pretrained, config: RunConfig, task: Task) -> list[str]:
    """Returns a message if the run's tokenizer gives other ids than the pretrained model has learnt."""
    if task.tokenizer:
        change = source.other_ids(task.tokenizer, sentinels_may_move=True)
    else:
        fingerprints = {source.identity().get("tokenizer"), task.identity()["tokenizer"]} - {None}
        change = "another one made the shards" if len(fingerprints) > 1 else None
    if not change:
        return []
    return [
        f"the tokenizer gives other ids than {config.init_from} (`init_from`) has learnt: {change}. Name the model's "
        "own as `tokenizer.source`, or one that only adds tokens after its last, and make the data with it."
    ]


def _pretrained_weights(
    source: Pretrained, model: ModelConfig, task: Task, random: Mapping[str, LazyTensor]
) -> LazyWeights:
    """Returns the source's weights, adapted to the run's vocabulary and heads. `random` are the initial weights."""
    own = source.config()
    tensors = dict(source.weights(model).tensors)
    learnt = source.find_tokenizer()
    sentinels = (
        zip(learnt.sentinel_ids, task.tokenizer.sentinel_ids, strict=False)
        if learnt and task.tokenizer
        else ()
    )
    moves = {old: new for old, new in sentinels if old != new}
    for name in tensors.keys() & random.keys():
        (rows, *rest), (wanted, *wanted_rest) = tensors[name].shape, random[name].shape
        if (
            models.BY_VOCABULARY.fullmatch(name)
            and rows <= wanted
            and rest == wanted_rest
            and (rows < wanted or moves)
        ):
            tensors[name] = tensors[name].then(partial(_grown, random[name], moves), random[name].shape)
    if head := getattr(model, "head", None):
        tensors = _for_head(tensors, head, getattr(own, "head", None))
    if getattr(model, "share_positions", False):  # Converted, Megatron's one table is two equal ones.
        first, second = (
            tensors.get(f"{stack}.position_embedding.weight") for stack in ("encoder", "decoder")
        )
        if first and second and first.read().equal(second.read()):
            del tensors["decoder.position_embedding.weight"]
    tensors = {name: random[name] for name in random if name.endswith(".choice_bias")} | tensors
    if isinstance(model, models.BertConfig) and _sentence_task(source, own) != task.identity().get(
        "sentence_task"
    ):
        last = f"sentence_head.layers.{model.sentence_head_layers - 1}."
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(last)}
    return LazyWeights(tensors)


def _for_head(
    tensors: dict[str, LazyTensor], head: HeadConfig, own: HeadConfig | None
) -> dict[str, LazyTensor]:
    """Returns the tensors without the heads that a new task's head cannot take over. `own` is the stored head."""
    dropped = ["token_head.", "sentence_head.", "pooler."]
    if own and not own.embedding and own.pooler != head.pooler:
        dropped.append("head.pooler.")
    if own and (own.kind, own.labels) != (head.kind, head.labels):
        dropped.append("head.output.")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(tuple(dropped))}


def _grown(random: LazyTensor, moves: Mapping[int, int], known: Tensor) -> Tensor:
    """Returns an embedding with rows for new tokens, and with sentinels at their new ids.

    New rows lie near the mean of the others, so that their tokens are neither likely nor alike.
    """
    known, noise = known.float(), random.read()
    rows = known.mean(0) + _NEW_ROW_SPREAD * known.std(0) * noise / noise.std().clamp(min=1e-12)
    places = {old: old for old in range(len(known)) if old not in moves} | {
        new: old for old, new in moves.items()
    }
    rows[list(places)] = known[list(places.values())]
    return rows


def _sentence_task(source: Pretrained, model: ModelConfig) -> str:
    """Returns which sentence task a BERT has learnt.

    If that is not recorded, a post-norm BERT is taken to have Google's, and a pre-norm one Megatron's.
    """
    return source.identity().get("sentence_task") or ("next" if model.norm_position == "post" else "order")
