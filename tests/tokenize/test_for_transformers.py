"""What `save_for_transformers` writes gives our ids under AutoTokenizer."""

import json
import unicodedata

import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer, Qwen2Tokenizer

from megalith.models.architectures import ARCHITECTURES
from megalith.tokenize import TokenizerError, load_tokenizer, save_none_for_transformers, with_characters
from tests.tokenize.conftest import corpus, pieces, trained

TEXTS = [
    *corpus()[:5],
    "",
    "  Two  spaces\tand a tab ",
    "Café naïve ﬁn ① 灯塔\nnext",
    "a<mask> [MASK] <|endoftext|> b",
    "use <tool> and<tool>the boat",
    unicodedata.normalize("NFD", "Việt 한국 café"),
]


def assert_same_ids(tokenizer, folder):
    tokenizer.save_for_transformers(folder)
    peer = AutoTokenizer.from_pretrained(folder)
    expected = [tokenizer.template(ids) for ids in tokenizer.encode_batch(TEXTS, allow_special=True)]
    assert peer(TEXTS).input_ids == expected
    assert peer.decode(expected[0], skip_special_tokens=True) == tokenizer.decode(expected[0])
    assert (len(peer), peer.pad_token_id, peer.eos_token_id) == (
        tokenizer.vocab_size,
        tokenizer.pad_id,
        tokenizer.eos_id,
    )


def test_each_type(type, tmp_path):
    if type != "JiebaBPETokenizer":
        assert_same_ids(trained(type), tmp_path)
        return
    with pytest.raises(TokenizerError, match="no tokenizer that cuts words with Jieba"):
        trained(type).save_for_transformers(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {
            "model_type": "bpe",
            "vocab_size": 400,
            "byte_fallback": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
        {
            "model_type": "bpe",
            "vocab_size": 400,
            "byte_fallback": True,
            "user_defined_symbols": ["<tool>", "boat"],
        },
        {"vocab_size": 80, "user_defined_symbols": ["<tool>"], "add_dummy_prefix": False},
        {"vocab_size": 80, "treat_whitespace_as_suffix": True},
    ],
)
def test_sentencepiece_models_of_every_make(tmp_path, options):
    (tmp_path / "tokenizer.model").write_bytes(pieces(**options))
    assert_same_ids(load_tokenizer(tmp_path), tmp_path / "out")


def with_model(folder, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("model_type", [architecture.model_type for architecture in ARCHITECTURES])
def test_no_model_type_changes_the_ids_or_makes_up_a_tokenizer(model_type, tmp_path):
    for type in ("GPT2BPETokenizer", "SentencePieceTokenizer"):
        assert_same_ids(trained(type), with_model(tmp_path / type, model_type=model_type))
    save_none_for_transformers(with_model(tmp_path / "none", model_type=model_type))
    with pytest.raises(ValueError, match="Couldn't instantiate"):
        AutoTokenizer.from_pretrained(tmp_path / "none")


def test_a_qwen2_carries_a_class_only_if_its_rules_are_not_qwens(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    tokenizer = trained("GPT2BPETokenizer")
    tokenizer.save_for_transformers(with_model(tmp_path / "own", model_type="qwen2"))
    trusting = AutoTokenizer.from_pretrained(tmp_path / "own", trust_remote_code=True)
    assert trusting(TEXTS).input_ids == tokenizer.encode_batch(TEXTS, allow_special=True)

    qwens = Qwen2Tokenizer.from_pretrained(tmp_path / "own", pad_token="<|endoftext|>")
    qwens.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(
        load_tokenizer(tmp_path / "tokenizer.json"), with_model(tmp_path / "qwen", model_type="qwen2")
    )
    assert not list((tmp_path / "qwen").glob("*.py"))


@pytest.mark.parametrize(
    ("name", "content", "pads"),
    [
        ("config.json", {"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]}, True),
        ("adapter_config.json", {"task_type": "SEQ_CLS"}, True),
        ("config.json", {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, False),
    ],
)
def test_a_classifier_without_a_padding_token_pads_with_eos(tmp_path, name, content, pads):
    (tmp_path / name).write_text(json.dumps(content))
    tokenizer = trained("GPT2BPETokenizer")
    tokenizer.save_for_transformers(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).pad_token_id == (tokenizer.eos_id if pads else None)


@pytest.mark.parametrize("type", ["BertWordPieceCase", "GPT2BPETokenizer", "SentencePieceTokenizer"])
def test_added_tokens_survive_saving_and_export(type, tmp_path):
    engine = with_characters(trained(type), "灯塔")._pipeline()
    engine.add_tokens(["<tool>"])
    engine.add_special_tokens(["<mask>", "[MASK]"])
    engine.save(str(tmp_path / "tokenizer.json"))
    load_tokenizer(tmp_path / "tokenizer.json").save(tmp_path / "saved")
    assert_same_ids(load_tokenizer(tmp_path / "saved"), with_model(tmp_path / "out", model_type="qwen2"))
    for folder in ("saved", "out"):
        assert load_tokenizer(tmp_path / folder).encode_batch(TEXTS, allow_special=True) == [
            encoding.ids for encoding in engine.encode_batch(TEXTS, add_special_tokens=False)
        ]


def test_a_taggers_words_follow_a_space_whatever_cuts_them(tmp_path):
    trained("GPT2BPETokenizer").save(tmp_path)
    engine = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    engine.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), engine.pre_tokenizer])
    engine.save(str(tmp_path / "tokenizer.json"))
    load_tokenizer(tmp_path).save_for_transformers(tmp_path / "out", by_word=True)
    found = AutoTokenizer.from_pretrained(tmp_path / "out")(["the", "a1b"], is_split_into_words=True)
    assert found.input_ids == engine.encode(" the a1b").ids


def test_a_bert_frames_pairs_whatever_its_tokenizer(tmp_path):
    tokenizer = trained("SentencePieceTokenizer")
    tokenizer.save_for_transformers(tmp_path, token_types=True)
    first, second = tokenizer.encode_batch(["the boat", "a"])
    pair = AutoTokenizer.from_pretrained(tmp_path)("the boat", "a")
    assert pair.input_ids == [tokenizer.cls_id, *first, tokenizer.sep_id, *second, tokenizer.sep_id]
    assert pair.token_type_ids == [0] * (len(first) + 2) + [1] * (len(second) + 1)


def test_the_frame_the_length_and_token_types_can_be_chosen(tmp_path):
    tokenizer = trained("BertWordPieceCase")
    tokenizer.save_for_transformers(tmp_path, max_length=4, around=([], [7]))
    assert dict(AutoTokenizer.from_pretrained(tmp_path)(corpus()[0], truncation=True)) == {
        "input_ids": [*tokenizer.encode(corpus()[0])[:3], 7],
        "attention_mask": [1] * 4,
    }
    tokenizer.save_for_transformers(tmp_path, token_types=True)
    assert AutoTokenizer.from_pretrained(tmp_path)("a", "a").token_type_ids == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("has_start", [False, True])
def test_the_template_names_only_the_tokens_that_it_adds(tmp_path, has_start):
    """llama.cpp's converter takes any last entry for the end token, and would add it to every prompt."""
    tokenizer = trained("GPT2BPETokenizer")
    before = [tokenizer.eod_id] * has_start
    tokenizer.save_for_transformers(tmp_path, around=(before, []))
    template = json.loads((tmp_path / "tokenizer.json").read_text(encoding="utf-8"))["post_processor"]
    named = [entry["SpecialToken"]["id"] for entry in template.get("single", ()) if "SpecialToken" in entry]
    assert named == ["<|endoftext|>"] * has_start
    assert AutoTokenizer.from_pretrained(tmp_path)("a").input_ids == before + tokenizer.encode("a")
