"""Reads a model without a head as an embedding model, and a regression model as a reranker."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...config import DenseLayer, EmbeddingConfig, HeadConfig, ModelConfig, RerankerConfig
from ...config.limits import require
from ...errors import ModelError
from ...tensors.accounting import tracked
from ...tensors.lazy import Tensors
from ..stored import Folder, StoredModel, reading_settings
from .names import (
    ACTIVATIONS,
    DENSE,
    IDENTITY,
    MODEL_FILE,
    MODULES_FILE,
    OLD_ACTIVATION_KEY,
    POOLINGS,
    SIGMOID,
    TRANSFORMER_FILES,
)
from .writing import without_embedding_head

# The Transformer module's settings that would change the inputs, and which must therefore be unset.
_UNSUPPORTED = """
    model_args model_kwargs tokenizer_args processor_kwargs config_args config_kwargs processing_kwargs query_length
    document_length query_expansion
""".split()


def with_sentence_modules(model: StoredModel, folder: Folder) -> StoredModel:
    """Returns the model with the head that sentence-transformers' files in its folder describe, if there are any.

    If those cannot be honoured, the model stays as it is, which serves other tasks, and `unread_modules` says why.
    """
    config, modules = model.config, list[Any]()
    head: HeadConfig | None = getattr(config, "head", None)
    try:
        with reading_settings(f"the sentence-transformers model in {folder.name}"):
            # The hub is not asked about a model with a head, which seldom has the file.
            classes = folder.settings.get("architectures") or ()
            is_bare = not (head or config.has_decoder) and all(name.endswith("Model") for name in classes)
            path = folder.find_module_file(
                MODULES_FILE, download=is_bare or "sentence_transformers" in folder.settings
            )
            modules = json.loads(path.read_bytes()) if path else []
            if head and head.kind == "regression" and (reranker := _read_reranker(folder, modules, config)):
                head = head.model_copy(update={"reranker": reranker})
                return replace(model, config=config.model_copy(update={"head": head}))
            # A CrossEncoder with several labels is a plain classifier.
            return _as_embedding_model(model, folder, modules) if modules[bool(head) :] else model
    except ModelError as error:
        return replace(model, unread_modules=str(error), unread_weights=_layers_with_weights(modules))


def transformer_subfolder(folder: Path) -> str:
    """Returns the subfolder in which the oldest layout has the transformer's files, or "" for any other folder."""
    # `with_sentence_modules` reports a damaged file.
    with suppress(OSError, ValueError, LookupError, TypeError):
        path = json.loads((folder / MODULES_FILE).read_bytes())[0]["path"]
        if _is_subfolder_name(path) and (folder / path).is_dir():
            return path
    return ""


def _is_subfolder_name(path: str) -> bool:
    return Path(path).name == path != ".."


def _layers_with_weights(modules: Any) -> list[str]:
    """Names the modules that have weights in subfolders. The list may be damaged in any way."""
    return [
        f"the layer in {module.get('path')}/"
        for module in (modules if isinstance(modules, list) else ())
        if isinstance(module, dict)
        and not str(module.get("type")).endswith(("Transformer", ".Pooling", ".Normalize", ".Dropout"))
    ]


def _as_embedding_model(model: StoredModel, folder: Folder, modules: list[Any]) -> StoredModel:
    """Returns the model with an embedding head. Raises a ValueError that names whatever cannot be honoured."""
    config = model.config
    if config.family == "t5" or config.head:
        raise ValueError("an embedding model must be an encoder or a GPT, without another head")
    pooling, dense, normalize = _sorted_modules(modules)
    overall = _settings(folder, MODEL_FILE)
    require(overall, model_type="SentenceTransformer")
    prompts = tuple((name, text or "") for name, text in (overall.get("prompts") or {}).items())
    if (similarity := overall.get("similarity_fn_name") or "cosine") not in ("cosine", "dot"):
        raise ValueError(f"its similarity_fn_name is {similarity}; cosine and dot are supported")
    pooling_settings = _settings(folder, f"{pooling}/config.json", is_needed=True)
    if any(text for _, text in prompts):
        require(pooling_settings, include_prompt=True)

    layers, weights = [], Tensors()
    for number, path in enumerate(dense):
        layers.append(_read_dense(_settings(folder, f"{path}/config.json", is_needed=True)))
        stored = folder.read_module_tensors(path)
        weights |= {f"{DENSE}{number}.{name.removeprefix('linear.')}": stored[name] for name in stored}
    transformer = _transformer_settings(folder, modules, "feature-extraction")
    embedding = EmbeddingConfig(
        dense=tuple(layers),
        normalize=normalize,
        width=overall.get("truncate_dim"),
        similarity=similarity,
        max_length=_max_length(folder, transformer, config),
        lower_case=bool(transformer.get("do_lower_case")),
        prompts=prompts,
        default_prompt=overall.get("default_prompt_name"),
    )
    head = HeadConfig(kind="embedding", pooling=_read_pooling(pooling_settings), embedding=embedding)
    own = tracked(weights)

    def tensors(wanted: ModelConfig | None) -> Tensors:
        """Returns the weights, with the embedding head's in place of the pretraining heads'."""
        found = model._tensors(wanted)
        if wanted and without_embedding_head(wanted) is wanted:  # Another task starts from the bare model.
            return found
        return {
            name: found[name] for name in found if not name.startswith(("token_head.", "sentence_head."))
        } | own

    return replace(
        model,
        config=config.model_copy(update={"head": head}),
        _tensors=tensors,
        _stored=lambda: [*model._stored(), *own.values()],
    )


def _sorted_modules(modules: list[Any]) -> tuple[str, list[str], bool]:
    """Returns the folder of the pooling, those of the dense layers, and whether the vectors are normalised."""
    # Dropout acts only in training. A class of anyone else's keeps its whole name, and so is refused.
    named = [
        (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path)
        for kind, path in ((module["type"], module["path"]) for module in modules)
        if not kind.endswith(".Dropout")
    ]
    kinds = [kind for kind, _ in named]
    dense = [path for kind, path in named if kind == "Dense"]
    expected = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    if kinds not in (expected, [*expected, "Normalize"]):
        raise ValueError(
            f"its modules are {', '.join(kinds)}; supported are a Transformer, a Pooling, any Dense layers and a "
            "Normalize, in that order"
        )
    if not all(_is_subfolder_name(path) for _, path in named):
        raise ValueError(f"each path in {MODULES_FILE} should name a folder beside it")
    return named[1][1], dense, kinds[-1] == "Normalize"


def _read_pooling(settings: Mapping[str, Any]) -> Any:
    """Returns our name for the pooling that a Pooling module's settings give, in either layout."""
    flags = [key for key, is_on in settings.items() if key.startswith("pooling_mode_") and is_on]
    modes = settings.get("pooling_mode") or flags or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    for ours, spellings in POOLINGS.items():
        if len(modes) == 1 and modes[0] in spellings:
            return ours
    raise ValueError(
        f"its pooling is {' with '.join(modes)}; one of mean, cls, lasttoken and max is supported"
    )


def _read_dense(settings: Mapping[str, Any]) -> DenseLayer:
    """Returns the layer that a Dense module's config describes, and raises on an unsupported activation."""
    require(settings, use_residual=False, module_input_name="sentence_embedding")
    activation = settings.get("activation_function", ACTIVATIONS["tanh"])
    for ours, theirs in ACTIVATIONS.items():
        if _is_torch_class(activation, theirs):
            return DenseLayer(settings["out_features"], ours, settings.get("bias", True))
    raise ValueError(
        f"a Dense module's activation is {activation}; Tanh, ReLU, GELU, SiLU and Identity are supported"
    )


def _is_torch_class(name: str, wanted: str) -> bool:
    """Returns whether a dotted name means that class, which torch.nn has under several paths."""
    return name.startswith("torch.") and name.rpartition(".")[2] == wanted.rpartition(".")[2]


def _read_reranker(folder: Folder, modules: list[Any], config: ModelConfig) -> RerankerConfig | None:
    """Returns the settings of a CrossEncoder, or None if nothing says that the regression model is one."""
    settings, overall = folder.settings, _settings(folder, MODEL_FILE) if modules else {}
    if not (modules or "sentence_transformers" in settings or OLD_ACTIVATION_KEY in settings):
        return None
    if len(modules) > 1:
        raise ValueError(f"its modules include {modules[1]['type']}; a reranker may have only a Transformer")
    require(overall, default_prompt_name=None)
    transformer = _transformer_settings(folder, modules, "sequence-classification") if modules else {}
    require(transformer, do_lower_case=False)
    activation = (
        overall.get("activation_fn")
        or (settings.get("sentence_transformers") or {}).get("activation_fn")
        or settings.get(OLD_ACTIVATION_KEY)
        or SIGMOID
    )
    sigmoid = _is_torch_class(activation, SIGMOID)
    if not (sigmoid or _is_torch_class(activation, IDENTITY)):
        raise ValueError(f"its activation is {activation}; Sigmoid and Identity are supported")
    return RerankerConfig(sigmoid=sigmoid, max_length=_max_length(folder, transformer, config))


def _transformer_settings(folder: Folder, modules: list[Any], task: str) -> Mapping[str, Any]:
    """Returns the settings of the Transformer module. Raises unless it reads plain texts, for that task."""
    found = (_settings(folder, Path(modules[0]["path"], name).as_posix()) for name in TRANSFORMER_FILES)
    settings = next(filter(None, found), {})
    require(settings, transformer_task=task)
    if key := next(filter(settings.get, _UNSUPPORTED), None):
        raise ValueError(f"its Transformer module sets {key}, which is not supported")
    if "message" in (settings.get("modality_config") or ()):
        raise ValueError("its modality_config puts texts into a chat template, which is not supported")
    return settings


def _max_length(folder: Folder, transformer: Mapping[str, Any], config: ModelConfig) -> int | None:
    """Returns the most tokens of an input. Old folders have it with the module, and new ones with the tokenizer."""
    length = transformer.get("max_seq_length")
    if not length and (path := folder.find("tokenizer_config.json")):
        length = json.loads(path.read_bytes()).get("model_max_length")
    return int(length) if length and length < config.max_positions else None


def _settings(folder: Folder, name: str, *, is_needed: bool = False) -> Mapping[str, Any]:
    """Returns the content of a JSON file, which is empty if there is none."""
    path = folder.find_module_file(name)
    if path is None and is_needed:
        raise ValueError(f"it lacks {name}; copy the model again")
    return json.loads(path.read_bytes()) if path else {}
