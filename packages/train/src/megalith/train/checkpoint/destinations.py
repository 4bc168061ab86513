"""Checks the name of a converted model, whose ending leads users and programs to expect a certain format."""

from pathlib import Path

from megalith.train.errors import TrainError

_ENDINGS = {
    "a NeMo archive": ".nemo",
    "a Hugging Face folder": ".hf",
    "an adapter": ".peft",
    "a GGUF file": ".gguf .ggml .ggjt .llamafile",
    "an ONNX file": ".onnx .ort",
    "one file of weights": ".safetensors .bin .pt .pth .pkl .pickle .npz .npy .distcp",
    "a Lightning checkpoint": ".ckpt",
    "a TorchScript or ExecuTorch file": ".torchscript .jit .ptl .pt2 .pte .mar",
    "a TensorFlow or Flax file": ".h5 .hdf5 .keras .pb .tflite .msgpack",
    "a Core ML model": ".mlmodel .mlmodelc .mlpackage",
    "a TensorRT or Riva model": ".engine .plan .trt .qnemo .riva",
    "an archive": ".zip .tar .tgz .gz .xz .bz2 .zst .7z",
    "a text file": ".json .jsonl .yaml .yml .xml .txt",
}


def check_destination(destination: str | Path, path: Path, to: str) -> None:
    """Raises unless `path`, which the user spelt `destination`, is new and suits the format `to`."""
    if "://" in str(destination):
        raise TrainError(f"{destination} is no local path; convert to a folder, and upload that.")
    if (to == "nemo") != (path.suffix == ".nemo"):
        raise TrainError(f"a NeMo archive's name ends in .nemo, and no other's does; rename {destination}.")
    ending = path.suffix.lower()
    promised = next((kind for kind, endings in _ENDINGS.items() if ending in endings.split()), None)
    if promised and ending != f".{to}":
        raise TrainError(
            f"{destination} is a name for {promised}, but a folder in the {to} format would be written. Give a name "
            f"without {path.suffix}, and choose the format with --to: megalith, hf, nemo or peft. The converters of "
            "llama.cpp, ONNX and others take the hf folder."
        )
    if path.exists() and (to == "nemo" or not path.is_dir() or any(path.iterdir()) or path == Path.cwd()):
        raise TrainError(f"{destination} exists already; choose a new name, or remove it.")
