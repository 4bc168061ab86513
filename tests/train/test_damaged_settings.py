"""Damaged or oversized settings give a clear error, at once."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalith.train import TrainError, load_settings
from megalith.train.config.fields import flatten
from tests.damage import damaged
from tests.support import ROOT

WHOLE = (ROOT / "configs" / "gpt-6.7b.yaml").read_bytes().replace(b'"???"', b"corpus")
SYNTAX = [
    b"\n",
    b"\t",
    b": ",
    b"- ",
    b"? ",
    b"&a ",
    b"*a ",
    b"${",
    b"${a}",
    b"!!int ",
    b"!!bool ",
    b"!!set ",
    b"<<: ",
    b"~",
    b"[",
]
PATCHES = st.binary(min_size=1, max_size=4) | st.sampled_from(SYNTAX)
ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 30)
)
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 50))


def references(dot):
    return "s:\n  a0: x\n" + "".join(f"  a{n}: " + f"${{{dot}a{n - 1}}}" * 9 + "\n" for n in range(1, 20))


@settings(max_examples=70)
@given(content=damaged(WHOLE, PATCHES))
def test_damage_is_named_or_changes_only_what_it_hit(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"

    def values(content):
        path.write_bytes(content)
        return flatten(load_settings([path]).config.model_dump())

    try:
        actual = values(content)
    except TrainError as error:
        assert 0 < len(str(error)) < 2000
    else:
        changed = {name.split(".")[0] for name, value in values(WHOLE).items() if actual.get(name) != value}
        assert len(changed) <= 1 or WHOLE.startswith(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# " + "x" * (4 << 20), "larger than the 4 MiB"),
        ("model: " + "[" * 40 + "]" * 40, "line 1: settings may be nested 32 deep"),
        ("model: " + "[" * 200_000, "line 1.* nest"),
        (ALIAS_CHAIN, "run.yaml"),
        (ALIASES, "limit of 100000. Shorten the settings, or use fewer aliases"),
        ("model: &a {b: *a}", "recursive aliases"),
        (references("s."), "expand to more than 4 MiB"),
        (references("."), "expand to more than 4 MiB"),
        ("s:\n  a: ${s.b}\n  b: ${s.a}", "cannot be resolved"),
        ("s:\n  a: ${multiply:abc,1000000000000}", "cannot be resolved"),
        (
            WHOLE.decode().replace("num_layers: 32", "num_layers: 32000000"),
            "model.num_layers .32,000,000. is above",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_limits(tmp_path, content, message):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(TrainError, match=message):
        load_settings([tmp_path / "run.yaml"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"run_dir", b"```yaml\nrun_dir", "Remove the code fence"),
        (b"batch: ", b"\tbatch: ", "not tabs"),
        (b"run_dir: ", "run_dir:\xa0".encode(), "no-break spaces"),
        (b", global", ",\xa0global".encode(), "no-break spaces"),
    ],
)
def test_what_copying_does_to_a_file_is_named(tmp_path, old, new, message):
    (tmp_path / "run.yaml").write_bytes(WHOLE.replace(old, new))
    with pytest.raises(TrainError, match=message):
        load_settings([tmp_path / "run.yaml"])


def test_quoted_numbers_are_added_and_not_joined(tmp_path):
    (tmp_path / "run.yaml").write_bytes(WHOLE.replace(b"143051", b"\"${sum:'10',${multiply:'2','3'}}\""))
    assert load_settings([tmp_path / "run.yaml"]).config.duration.steps == 16


@pytest.mark.parametrize(
    "count", ["data.workers=1000", f"model.ffn_size={10**12}", f"duration.steps={10**30}"]
)
def test_absurd_counts_are_refused(count):
    with pytest.raises(TrainError, match=f"{count.partition('=')[0]} .* is above the limit"):
        load_settings([ROOT / "configs" / "gpt-6.7b.yaml", "data.prefixes=corpus", count])


def test_an_override_has_the_same_limits():
    with pytest.raises(TrainError, match="nested 32 deep"):
        load_settings([ROOT / "configs" / "gpt-6.7b.yaml", "data.prefixes=" + "[" * 40 + "]" * 40])


def test_ordinary_aliases_work(tmp_path):
    content = WHOLE.replace(b"max_positions: 2048", b"max_positions: &length 1024")
    (tmp_path / "run.yaml").write_bytes(content.replace(b"seq_length: 2048", b"seq_length: *length"))
    assert load_settings([tmp_path / "run.yaml"]).config.data.seq_length == 1024
