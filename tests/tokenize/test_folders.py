"""A Hugging Face folder means what its tokenizer.json says, and otherwise what it means to transformers."""

import functools
import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from megalith.tokenize import TokenizerError, build_tokenizer, load_tokenizer
from tests.tokenize.conftest import pieces, trained

TEXTS = [
    "The Café's catamaran , is n't it ? 灯塔",
    " two  spaces <|end|> and<tool>[MASK] </s> <|endoftext|>x <extra_id_1> Catamarans ",
    "e\u0301 ﬁn\n" + "a" * 120,
    "",
]
TOKENS = ["catamaran", "<|end|>", "<tool>"]
FLAGS = st.fixed_dictionaries(
    {}, optional=dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), st.booleans())
)
SWITCHES = {
    "Bert": ("do_lower_case", "strip_accents", "tokenize_chinese_chars"),
    "GPT2": ("add_prefix_space", "add_bos_token", "add_eos_token"),
    "GPTNeoX": ("add_prefix_space", "add_bos_token"),
    "Roberta": ("add_prefix_space",),
    "Llama": ("add_prefix_space", "legacy", "add_bos_token", "add_eos_token"),
    "T5": (),
}


@functools.cache
def vocabularies(name, scratch):
    """The class's older files, and its tokenizer.json."""
    folder = scratch / f"vocabulary-{name}"
    folder.mkdir()
    if name == "Llama":
        old = {
            "tokenizer.model": pieces(
                model_type="bpe", vocab_size=400, byte_fallback=True, normalization_rule_name="identity"
            )
        }
    elif name == "T5":
        old = {"spiece.model": pieces(vocab_size=70, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)}
    else:
        trained("BertWordPieceCase" if name == "Bert" else "GPT2BPETokenizer").save(folder)
        old = {
            path.name: path.read_bytes()
            for path in folder.iterdir()
            if path.name.startswith(("vocab", "merges"))
        }
    written(
        folder := scratch / f"whole-{name}",
        old | {"tokenizer_config.json": {"tokenizer_class": f"{name}Tokenizer"}},
    )
    return old, {"tokenizer.json": AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str().encode()}


def written(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


@st.composite
def descriptions(draw, name, size):
    switches = (
        *SWITCHES[name],
        "clean_up_tokenization_spaces",
        "split_special_tokens" if name != "T5" else "legacy",
    )
    config = draw(st.fixed_dictionaries({}, optional=dict.fromkeys(switches, st.booleans())))
    files = {"tokenizer_config.json": config}
    if name != "Llama" and draw(st.booleans()):
        files["config.json"] = {"model_type": name.lower().replace("neox", "_neox")}
    else:
        config["tokenizer_class"] = f"{name}Tokenizer" + draw(st.sampled_from(["", "Fast"]))
    if draw(st.booleans()):
        config["added_tokens_decoder"] = {
            size + i: {"content": token, **draw(FLAGS)} for i, token in enumerate(TOKENS[:2])
        }
    if draw(st.booleans()):
        files["added_tokens.json"] = {token: size + i for i, token in enumerate(TOKENS[::-1])}
    roles = {
        "pad_token": st.sampled_from(["<|end|>", "<tool>"]),
        "mask_token": st.just({"__type": "AddedToken", "content": "[MASK]", "lstrip": True}),
    }
    config |= draw(
        st.fixed_dictionaries(
            {}, optional=roles | {"additional_special_tokens": st.just(["<tool>"])} if name != "T5" else roles
        )
    )
    if draw(st.booleans()):
        files["special_tokens_map.json"] = {"pad_token": {"content": "<|end|>", "rstrip": True}}
    return files


def assert_agree(ours, theirs):
    assert (ours.vocab_size, ours.pad_id) == (len(theirs), theirs.pad_token_id)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.template(ours.encode(text, allow_special=True)) == ids, text
        for skip in (True, False):
            assert ours.decode(ids, skip_special=skip) == theirs.decode(ids, skip_special_tokens=skip)
    assert ours.encode_padded(*TEXTS[:2], allow_special=True)["tokens"] == [theirs.encode(*TEXTS[:2])]


@pytest.mark.parametrize("name", SWITCHES)
@settings(max_examples=20)
@given(data=st.data())
def test_generated_folders(name, tmp_path_factory, data):
    old, whole = vocabularies(name, tmp_path_factory.getbasetemp())
    description = json.loads(whole["tokenizer.json"])
    size = max(
        len(description["model"]["vocab"]), *(token["id"] + 1 for token in description["added_tokens"])
    )
    files = (whole if data.draw(st.booleans()) else old) | data.draw(descriptions(name, size))
    if "tokenizer.json" in files:  # Transformers would let these two keys undo what the file says.
        config = files["tokenizer_config.json"]
        config.pop("legacy", None)
        config.get("added_tokens_decoder", {}).update(
            (token.pop("id"), token) for token in description["added_tokens"]
        )
    folder = written(tmp_path_factory.mktemp("folder"), files)
    load_tokenizer(folder).save(folder / "saved")
    ours = load_tokenizer(folder / "saved")
    assert_agree(ours, AutoTokenizer.from_pretrained(folder))
    ours.save_for_transformers(folder / "out")
    assert_agree(ours, AutoTokenizer.from_pretrained(folder / "out"))


def digits_first(engine):
    """As SmolLM2 does. The new merge makes the ids show it."""
    model = json.loads(engine.to_str())["model"]
    model["vocab"]["ĊĊ"] = model["vocab"].pop("".join(model["merges"].pop()))
    engine.model = tokenizers.models.BPE(model["vocab"], [*map(tuple, model["merges"]), ("Ċ", "Ċ")])
    engine.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), engine.pre_tokenizer])


def lower_case(engine):
    engine.normalizer = normalizers.Lowercase()


def cased(engine):
    engine.normalizer = normalizers.BertNormalizer(lowercase=False)
    engine.model.max_input_chars_per_word = 500


def as_llama_2_was_published(engine):
    engine.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    engine.pre_tokenizer = None


def own_frame(engine):
    engine.post_processor = processors.TemplateProcessing("$A end end", special_tokens=[("end", 2)])


def unlisted_token(engine):
    engine.add_tokens(["catamaran"])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("GPT2", digits_first),
        ("GPT2", unlisted_token),
        ("GPTNeoX", lower_case),
        ("Roberta", digits_first),
        ("Bert", cased),
        ("Bert", own_frame),
        ("Llama", as_llama_2_was_published),
        ("T5", lower_case),
    ],
)
def test_a_folders_own_file_decides_and_survives_export(name, change, tmp_path, tmp_path_factory):
    _, whole = vocabularies(name, tmp_path_factory.getbasetemp())
    engine = tokenizers.Tokenizer.from_str(whole["tokenizer.json"].decode())
    listed = {i: token.__getstate__() for i, token in engine.get_added_tokens_decoder().items()}
    change(engine)
    config = {"tokenizer_class": f"{name}Tokenizer", "added_tokens_decoder": listed}
    written(tmp_path, {"tokenizer.json": engine.to_str().encode(), "tokenizer_config.json": config})
    texts = [*TEXTS, "Steps:\n\n1. Go  2 miles"]
    expected = [encoding.ids for encoding in engine.encode_batch(texts)]
    ours = load_tokenizer(tmp_path)
    assert [ours.template(ids) for ids in ours.encode_batch(texts, allow_special=True)] == expected
    assert [ours.template(ids) for ids in ours.bulk_encoder(allow_special=True)(texts)] == expected
    ours.save_for_transformers(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(texts).input_ids == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.model": b"IQ== 0\nIg== 1\nIw== 2\n"}, "a tiktoken vocabulary"),
        ({"vocab.txt": "<unk>\t0\n<s>\t0\n▁the\t-3.5\n".encode()}, r"give the \.model file"),
        ({"tokenizer.json": b"<!DOCTYPE html>"}, "a web page"),
        ({"vocab.txt": b'{"a": 0}'}, "is JSON"),
        (
            {"vocab.txt": b"[UNK]", "tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}},
            "BertJapaneseTokenizer",
        ),
        ({"vocab.txt": b"[UNK]", "config.json": {"model_type": "roformer"}}, "RoFormerTokenizer"),
        (
            {
                "vocab.txt": b"[UNK]\n[CLS]\n[SEP]",
                "tokenizer_config.json": {"added_tokens_decoder": {"3": {}}},
            },
            "cannot be used",
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, files, message):
    with pytest.raises(TokenizerError, match=message):
        load_tokenizer(written(tmp_path, files))


def test_a_sentencepiece_model_is_named_under_another_type(tmp_path):
    trained("SentencePieceTokenizer").save(tmp_path)
    with pytest.raises(TokenizerError, match="is a SentencePiece model"):
        build_tokenizer("BertWordPieceCase", vocab_file=tmp_path / "tokenizer.model")
