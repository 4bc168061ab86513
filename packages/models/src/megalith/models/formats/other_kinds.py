"""Names the model files that cannot be read, so that a message can say what they are."""

from fnmatch import fnmatch
from pathlib import Path

from ..errors import ModelError

_ORIGINAL = "give the folder of the PyTorch model that it was made from"
_KINDS = {
    "adapter_config.json": "a PEFT adapter without its weights; give the folder that has adapter_model.safetensors too",
    "*.gguf": f"a GGUF model, for llama.cpp; {_ORIGINAL}",
    "*.onnx": f"an ONNX model; {_ORIGINAL}",
    "*.h5": "a TensorFlow model; load it in transformers 4 with from_tf=True, and save it again",
    "*.ckpt.index": "a TensorFlow checkpoint; convert it with transformers' script for that model",
    "*.msgpack": "a Flax model; load it in transformers 4 with from_flax=True, and save it again",
    "consolidated.*": "a model in Meta's or Mistral's own format; give its Hugging Face version",
    "*.safetensors": "only weights; give a folder that has both config.json and model.safetensors",
}


def refuse_run(folder: Path) -> None:
    """Raises for a training run's folder or checkpoint, whose format is megalith.train's."""
    is_checkpoint = (folder / "checkpoint.json").is_file() and (folder / ".metadata").is_file()
    marks = ("checkpoints/*/checkpoint.json", "model/export.json")
    is_run = not (folder / "config.json").exists() and any(any(folder.glob(mark)) for mark in marks)
    if not (is_checkpoint or is_run):
        return
    export = folder / "model"
    raise ModelError(
        f"{folder} is a {'checkpoint' if is_checkpoint else 'folder'} of a Megalith run, which megalith.train reads: "
        f"load it with megalith.train.Predictor({str(folder)!r}).model, or make a model folder of it with "
        f"`megalith convert {folder} NEW`"
        + (f", or name its export, {export}" if (export / "config.json").is_file() else "")
    )


def other_kind(path: Path) -> str | None:
    """Returns what an unreadable file or folder is and what to do about it, or None if that is not known."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    for pattern, kind in _KINDS.items():
        for file in files:
            if fnmatch(file.name.lower(), pattern):
                return f"{file} is {kind}"
    return None
