"""An adapter is written for, and merged into, only the model that it was trained on."""

import json
import shutil

import pytest
import torch

from megalith import models
from megalith.train import TrainError, convert
from megalith.train.checkpoint.pretrained import Pretrained
from tests.support import megalith
from tests.train.runs import VOCAB

LORA = ("lora.rank=2", "duration.steps=2", "validation.batches=0", "validation.test_batches=0")


def nudge(folder, name):
    """Changes one entry of one tensor."""
    weights = {key: tensor.clone() for key, tensor in models.read_weights(folder).items()}
    weights[name][1, 2] += 1e-3
    models.save_hf_model(models.read_config(folder), weights, folder)


def test_a_base_that_has_changed_is_refused_both_ways(run, baseline, tmp_path):
    convert(baseline("gpt").folder, base := tmp_path / "base", to="hf")
    tuned = run("gpt", *LORA, f"init_from={base}")
    convert(tuned.folder, adapter := tmp_path / "adapter", to="peft")
    copy = shutil.copytree(base, tmp_path / "copy")

    def edit_config():
        settings = json.loads((base / "config.json").read_text())
        (base / "config.json").write_text(json.dumps(settings | {"activation_function": "relu"}))

    for change, message in (
        (lambda: nudge(base, "decoder.blocks.1.mlp.up.weight"), "h.1.mlp.c_fc.weight has changed"),
        (lambda: nudge(base, "embedding.weight"), "wte.weight has changed"),
        (edit_config, "activation is relu"),
    ):
        change()
        for source in (tuned.folder, tuned.folder / "checkpoints/step=2"):
            with pytest.raises(TrainError, match=f"{message}.* --base"):
                convert(source, tmp_path / "new", to="peft")
        with pytest.raises(models.ModelError, match=f"no longer the model .*{message}"):
            convert(adapter, tmp_path / "new")
        assert not (tmp_path / "new").exists()
        shutil.copytree(copy, base, dirs_exist_ok=True)

    # Where the base has gone, the adapter is still written, and still knows it.
    shutil.rmtree(base)
    convert(tuned.folder, tmp_path / "blind", to="peft")
    assert (
        megalith("convert", tuned.folder, tmp_path / "moved", "--to", "peft", "--base", copy).exit_code == 0
    )
    torch.testing.assert_close(dict(Pretrained(tmp_path / "moved").weights()), tuned.weights)
    convert(baseline("gpt", "seed=1").folder, base, to="hf")
    with pytest.raises(models.ModelError, match="no longer the model"):
        models.load_model(tmp_path / "blind")


def test_a_base_run_that_trained_on_is_refused(run, copy_of, tmp_path):
    base = copy_of("gpt")
    tuned = run("gpt", *LORA, f"init_from={base.folder}", name="tuned")
    convert(base.folder, tmp_path / "kept", to="hf")
    run("gpt", "duration.steps=5", name="run")
    with pytest.raises(TrainError, match="run/model is not the model that the adapter was trained on"):
        convert(tuned.folder, tmp_path / "adapter", to="peft")
    convert(tuned.folder, tmp_path / "adapter", to="peft", base=tmp_path / "kept")
    torch.testing.assert_close(dict(Pretrained(tmp_path / "adapter").weights()), tuned.weights)

    # As in peft, a token that only the adapter's tokenizer has gets the mean row.
    for file in (tmp_path / "adapter").glob("*token*"):
        file.unlink()
    (tmp_path / "adapter/vocab.txt").write_text("\n".join([*VOCAB.read_text().split(), "ketch"]))
    convert(tmp_path / "adapter", tmp_path / "grown")
    table = tuned.weights["embedding.weight"]
    torch.testing.assert_close(
        models.read_weights(tmp_path / "grown")["embedding.weight"], torch.cat([table, table.mean(0)[None]])
    )
    (tmp_path / "adapter/tokenizer.json").write_text("{")
    assert Pretrained(tmp_path / "adapter").find_tokenizer() is None  # The base's would give other ids.
