"""Trained tokenizers of every type, and what the interface promises of each."""

import json
import pickle

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from megalith.tokenize import (
    TOKENIZER_TYPES,
    TokenizerError,
    build_tokenizer,
    load_tokenizer,
    train_tokenizer,
)
from tests.tokenize.conftest import CLASSIC_FILES, TRAINABLE_SIZES, corpus, trained

TEXTS = [*corpus()[:3], "", "a [SEP] <|endoftext|> </s> b\n灯塔"]


def behaviour(tokenizer):
    ids = tokenizer.encode_batch(TEXTS)
    special = tokenizer.encode_batch(TEXTS, allow_special=True)
    names = {
        *vars(tokenizer),
        "fingerprint",
        "behaviour",
    }  # These two are in `vars` only once they are computed.
    public = {name: getattr(tokenizer, name) for name in names if name[0] != "_"}
    return ids, special, tokenizer.template([7]), tokenizer.decode(special[-1]), public


def test_size_is_exact_and_text_survives(type):
    tokenizer, text = trained(type), corpus()[0]
    assert tokenizer.vocab_size == TRAINABLE_SIZES[type]
    assert len(tokenizer.encode(text)) < 0.7 * len(text)
    assert tokenizer.decode(tokenizer.encode(text)) == (text.lower() if "Lower" in type else text)


def test_training_again_gives_the_same_ids(type):
    again = train_tokenizer(type, iter(corpus()), TRAINABLE_SIZES[type])
    ids = range(again.vocab_size)
    assert [again.id_to_token(i) for i in ids] == [trained(type).id_to_token(i) for i in ids]


def test_saved_classic_and_pickled_copies_agree(type, tmp_path):
    expected = behaviour(trained(type))
    trained(type).save(tmp_path)
    files = {option: tmp_path / name for option, name in CLASSIC_FILES[type].items()}
    assert behaviour(load_tokenizer(tmp_path)) == expected
    assert behaviour(build_tokenizer(type, **files)) == expected
    assert behaviour(pickle.loads(pickle.dumps(trained(type)))) == expected
    if type != "JiebaBPETokenizer":  # Its file alone does not say that Jieba cuts the text.
        assert behaviour(load_tokenizer(next(iter(files.values())))) == expected


def test_special_spellings_are_text_unless_allowed(type):
    tokenizer = trained(type)
    text = f"the {tokenizer.id_to_token(tokenizer.eod_id)} goose"
    assert tokenizer.eod_id not in tokenizer.encode(text)
    ids = tokenizer.encode(text, allow_special=True)
    assert ids.count(tokenizer.eod_id) == 1
    assert tokenizer.decode(ids, skip_special=False) == text
    assert tokenizer.decode(ids).split() == ["the", "goose"]


def test_sentinels_are_added_always_found_and_saved(type, tmp_path):
    base = trained(type)
    base.save(tmp_path / "base")
    tokenizer = build_tokenizer("HuggingFaceTokenizer", model=tmp_path / "base", extra_ids=3)
    assert base.sentinel_ids == ()
    assert tokenizer.sentinel_ids == tuple(range(base.vocab_size, base.vocab_size + 3))
    assert tokenizer.pad_id is not None
    assert tokenizer.encode_batch(TEXTS) == base.encode_batch(TEXTS)
    ids = tokenizer.encode("goose<extra_id_2>")
    assert ids == [*base.encode("goose"), tokenizer.sentinel_ids[2]]
    assert tokenizer.decode(ids) == "goose"
    tokenizer.save(tmp_path / "t5")
    assert behaviour(load_tokenizer(tmp_path / "t5", extra_ids=2)) == behaviour(tokenizer)
    if "model" not in CLASSIC_FILES[type]:  # SentencePiece's additions are not in the model file.
        files = {option: tmp_path / "t5" / name for option, name in CLASSIC_FILES[type].items()}
        assert build_tokenizer(type, **files).encode("goose<extra_id_2>") == ids


@pytest.mark.parametrize("type", ["BertWordPieceCase", "GPT2BPETokenizer", "SentencePieceTokenizer"])
def test_word_starts_group_pieces_into_words(type):
    tokenizer = trained(type)
    starts, words = tokenizer.word_starts(), []
    for i in tokenizer.encode("The keeper unhinged signs."):
        if starts[i] or not words:
            words.append([])
        words[-1].append(i)
    assert len(starts) == tokenizer.vocab_size
    assert [tokenizer.decode(word).strip() for word in words] == ["The", "keeper", "unhinged", "signs", "."]


def test_ids_outside_the_vocabulary(type):
    tokenizer = trained(type)
    assert tokenizer.decode([*tokenizer.encode("goose"), tokenizer.vocab_size + 5]) == "goose"
    assert tokenizer.id_to_token(tokenizer.vocab_size) is None
    assert tokenizer.token_to_id("no such token") is None
    with pytest.raises(TokenizerError, match="-100"):
        tokenizer.decode([-100])


@given(st.text(), st.sampled_from(["GPT2BPETokenizer", "JiebaBPETokenizer"]))
def test_byte_level_types_lose_nothing(text, type):
    assert trained(type).decode(trained(type).encode(text)) == text


@pytest.mark.parametrize("type", [name for name in TOKENIZER_TYPES if name not in TRAINABLE_SIZES])
def test_each_other_type_gives_its_own_kind_or_is_refused(type, tmp_path):
    code = "def fog(sea):\n    return  Boat.home[12]\t灯塔"
    if type not in ("GPTSentencePieceTokenizer", "MistralTokenizer"):
        with pytest.raises(
            TokenizerError, match=f"{type} .* cannot be trained. Use one of .*GPT2BPETokenizer"
        ):
            train_tokenizer(type, [code], 300)
        return
    train_tokenizer(type, [code] * 5, 300).save(tmp_path)
    model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert model.decode(model.encode(f"{code} é")) == f"{code} é"
    assert build_tokenizer(type, model=tmp_path / "tokenizer.model").encode(code) == model.encode(code)


def test_too_small_a_vocabulary_names_one_that_works(type):
    with pytest.raises(TokenizerError, match="at least") as error:
        train_tokenizer(type, corpus(), 20)
    size = int(str(error.value).split()[-1].rstrip("."))
    assert train_tokenizer(type, corpus(), size).vocab_size == size


def test_too_little_text(type, caplog):
    assert train_tokenizer(type, corpus(), 5000).vocab_size < 5000
    assert "of the 5000 tokens" in caplog.text
    with pytest.raises(TokenizerError, match="no text"):
        train_tokenizer(type, ["", " \n"], 500)


@pytest.mark.parametrize("failure", [LookupError, KeyboardInterrupt])
def test_a_failure_while_reading_comes_through(type, failure):
    def texts():
        yield from corpus()
        raise failure

    with pytest.raises(failure):
        train_tokenizer(type, texts(), 350)


def test_sentencepiece_learns_from_long_lines():
    tokenizer = train_tokenizer("SentencePieceTokenizer", [" ".join(corpus())], 70)
    assert tokenizer.unk_id not in tokenizer.encode(corpus()[0])


def test_a_newer_or_damaged_save_is_refused(tmp_path):
    trained("GPT2BPETokenizer").save(tmp_path)
    manifest = tmp_path / "megalith_tokenizer.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    with pytest.raises(TokenizerError, match="format version 2"):
        load_tokenizer(tmp_path)
    manifest.write_text("{}")
    with pytest.raises(TokenizerError, match="damaged"):
        load_tokenizer(tmp_path)
