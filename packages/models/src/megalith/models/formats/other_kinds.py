"""Names the model files that cannot be read, so that a message can say what they are."""

from fnmatch import fnmatch
from pathlib import Path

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


def other_kind(path: Path) -> str | None:
    """What a file is, or what a folder holds in place of a model, and what to do; None if that is not known."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    for pattern, kind in _KINDS.items():
        for file in files:
            if fnmatch(file.name.lower(), pattern):
                return f"{file} is {kind}"
    return None
