"""NeMo-Aligner's configs and data give the runs that the native settings give."""

import pytest

from megalith.train import TrainError, load_settings, train
from tests.support import FIXTURES
from tests.train.labelled import write_lines
from tests.train.preferences import tune, write_base
from tests.train.runs import Run, assert_same_run

DPO = FIXTURES / "settings" / "aligner_dpo.yaml"
ROWS = [(f"<|start|>{'q' * n}\n", "Y" * (n % 3 + 1), "no" * (1 + 20 * (n == 5))) for n in range(1, 10)]
LIKE_ALIGNER = (
    *("data.plain_text=true", "data.allow_special=true", "data.add_eos=false", "data.cut=drop"),
    *("data.shuffle=true", "data.drop_last=true", "data.max_length=30"),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_base(tmp_path_factory.mktemp("aligner"))
    for name in ("train", "dev"):
        write_lines(
            folder / f"{name}.jsonl",
            [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in ROWS],
        )
    keys = ("prompt", "chosen_response", "rejected_response")
    write_lines(folder / "dpo.jsonl", [dict(zip(keys, row, strict=True)) for row in ROWS])
    write_lines(folder / "rm.jsonl", [{"text": prompt + one} for prompt, *answers in ROWS for one in answers])
    return folder


def words(folder, run_dir, file, *overrides):
    files = f"model.data.data_prefix={{train: [{file}], validation: [{file}], test: [{file}]}}"
    start = f"pretrained_checkpoint.restore_from_path={folder}/base"
    cache = f"+model.data.index_mapping_dir={run_dir}-cache"
    return [DPO, start, f"exp_manager.explicit_log_dir={run_dir}", files, cache, *overrides]


def test_dpo_with_aligners_summed_ipo_and_sft_loss(folder, tmp_path):
    loss = "model.dpo.preference_loss=ipo", "model.dpo.sft_loss_weight=0.1", "++model.encoder_seq_length=30"
    train(words(folder, tmp_path / "theirs", folder / "dpo.jsonl", *loss))
    native = "data.loss=ipo data.per_token=false data.beta=0.3 data.sft_weight=0.1 data.sft_per_token=false"
    assert_same_run(Run(tmp_path / "theirs"), tune(folder, tmp_path / "ours", *LIKE_ALIGNER, *native.split()))
    assert Run(tmp_path / "theirs").column("consumed_samples") == [4, 8]


def test_a_reward_model_on_alternating_lines(folder, tmp_path):
    config = tmp_path / "training_rm.yaml"
    kept = [
        line
        for line in DPO.read_text().splitlines()
        if not line.lstrip().startswith(("ref_", "pref", "sft_"))
    ]
    config.write_text(
        "\n".join(kept).replace("  dpo:\n", "  reward_model_type: binary_ranking\n").replace("dpo", "rm")
    )
    train([config, *words(folder, tmp_path / "theirs", folder / "rm.jsonl", "model.data.seq_length=30")[1:]])
    assert_same_run(
        Run(tmp_path / "theirs"), tune(folder, tmp_path / "ours", *LIKE_ALIGNER, "data.kind=reward")
    )


def test_the_length_is_the_models_unless_it_is_lower_and_further_validation_sets_have_names(folder, tmp_path):
    usual = words(folder, tmp_path, "a.jsonl")
    lengths = [[], ["++model.encoder_seq_length=4096"], ["++model.encoder_seq_length=20"]]
    assert [load_settings([*usual, *more]).config.data.max_length for more in lengths] == [80, 80, 20]
    validation = load_settings(
        [*usual, "+model.data.data_prefix.validation_hard=[b.jsonl]"]
    ).config.data.validation
    assert (validation.files, validation.names) == (["a.jsonl", "b.jsonl"], ["validation", "validation_hard"])


@pytest.mark.parametrize(
    "override",
    [
        "model.dpo.preference_loss=rpo_sq",
        "model.data.data_impl=packed_jsonl",
        "model.data.data_prefix=all.jsonl",
    ],
)
def test_what_is_not_built_is_refused_by_its_key(folder, tmp_path, override):
    with pytest.raises(TrainError, match=override.partition("=")[0]):
        load_settings(words(folder, tmp_path, "a.jsonl", override))
