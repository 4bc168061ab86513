import functools
import json
import textwrap

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megalith.indexed_data import IndexedDataset, preprocess
from megalith.tokenize import TokenizerError, load_tokenizer, split_sentences
from tests.support import shared
from tests.tokenize.conftest import TRAINABLE_SIZES, trained

AWKWARD = [*"aA .!?\n\r\t\"'“”()。é🙂\0\xa0\u2028", "Mr. ", "\n\n"]


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        (
            "Mr. Reed paid 3.50 for it. Was it good?  Yes!",
            ["Mr. Reed paid 3.50 for it.", "Was it good?", "Yes!"],
        ),
        ("The ferry left\nLeith at dawn. It\nsank.", ["The ferry left\nLeith at dawn.", "It\nsank."]),
        ("A title\r\n \r\nThe text", ["A title", "The text"]),
        ("灯塔在海边。天气很好！", ["灯塔在海边。", "天气很好！"]),
        (" \n", []),
    ],
)
def test_sentences(text, sentences):
    assert split_sentences(text) == sentences


def test_a_long_quotation_is_cut_too():
    sentences = split_sentences("“" + "The goose counted the hinges. " * 20 + "Then it left.” We stayed.")
    assert len(sentences) == 22
    assert sentences[-2:] == ["Then it left.”", "We stayed."]


def test_the_language_chooses_the_abbreviations():
    text = "Er kam bzw. Sie ging."
    assert (len(split_sentences(text, "de-AT")), len(split_sentences(text, "english"))) == (1, 2)
    with pytest.raises(TokenizerError, match="not a language code"):
        split_sentences(text, "klingon")


def test_each_of_punkts_names_stands_for_its_code(monkeypatch):
    names = (
        "czech danish dutch English estonian finnish french german greek italian malayalam norwegian polish "
        "portuguese russian slovene spanish swedish turkish"
    )
    asked = []
    monkeypatch.setattr("sentencex.segment", lambda language, text: asked.append(language) or [text])
    for name in names.split():
        split_sentences("Fog.", name)
    assert asked == "cs da nl en et fi fr de el it ml no pl pt ru sl es sv tr".split()


def with_a_prefix_space(folder):
    trained("GPT2BPETokenizer").save_for_transformers(folder, by_word=True)
    return load_tokenizer(folder)


@pytest.mark.parametrize("keep_whitespace", [False, True])
@pytest.mark.parametrize("kind", [*TRAINABLE_SIZES, "prefix space"])
def test_a_split_document_gives_the_text_of_the_whole_one(kind, keep_whitespace, tmp_path):
    tokenizer = trained(kind) if kind in TRAINABLE_SIZES else with_a_prefix_space(tmp_path)
    sentences = ["The goose left.", "Was it late?", "It was.", "A title", "灯塔在海边。", "The end."]
    text = " {} {}\n{}  \r\n\r\n\t{}\n\n{}{}\xa0\n".format(*sentences)
    (tmp_path / "in.jsonl").write_text(json.dumps({"text": text}))
    [written] = preprocess(
        tmp_path / "in.jsonl",
        tmp_path / "out",
        tokenizer.bulk_encoder(),
        vocab_size=tokenizer.vocab_size,
        split_sentences=functools.partial(split_sentences, keep_whitespace=keep_whitespace),
    )
    dataset = IndexedDataset(written.prefix)
    stored = [dataset[i].tolist() for i in range(len(dataset))]
    whole, joined = tokenizer.encode(text), [token for ids in stored for token in ids]
    assert tokenizer.decode(joined, skip_special=False) == tokenizer.decode(whole, skip_special=False)
    assert keep_whitespace or joined == whole
    assert [tokenizer.decode(ids).strip() for ids in stored] == [
        tokenizer.decode(ids).strip() for ids in tokenizer.encode_batch(sentences)
    ]


def test_kept_white_space_suits_byte_level_tokenizers():
    assert split_sentences("It rains. We go.\n\nBye.", keep_whitespace=True) == [
        "It rains.",
        " We go.\n\n",
        "Bye.",
    ]


@given(st.lists(st.sampled_from(AWKWARD)).map("".join), st.sampled_from([1, 60]))
@example("A\xa0.", 1)
def test_no_text_is_lost(text, repeats):
    text = text * repeats + "x"
    assert "".join(split_sentences(text, keep_whitespace=True)) == text
    assert "".join("".join(split_sentences(text)).split()) == "".join(text.split())


def test_hard_wrapping_does_not_change_a_books_sentences():
    for line in shared("data/english/books.jsonl").read_text(encoding="utf-8").split("\n")[:200:20]:
        paragraphs = [" ".join(part.split()) for part in json.loads(line)["text"].split("\n\n")]
        wrapped = [textwrap.fill(part, break_on_hyphens=False, break_long_words=False) for part in paragraphs]
        sentences = split_sentences("\n\n".join(paragraphs))
        assert len(sentences) > len(paragraphs)
        assert [s.replace("\n", " ") for s in split_sentences("\n\n".join(wrapped))] == sentences


@pytest.mark.parametrize(
    "sentence",
    ["今天下雨了。", 'He said "It rains. We stay." to Mr. Reed. ', "word " * 2000 + "ends. "],
    ids=len,
)
def test_a_long_paragraph_is_split_a_window_at_a_time(sentence, monkeypatch):
    import sentencex

    alone, seen, segment = split_sentences(sentence), [], sentencex.segment
    monkeypatch.setattr(
        sentencex, "segment", lambda language, text: seen.append(len(text)) or segment(language, text)
    )
    repeats = 30_000 // len(sentence)
    assert split_sentences(sentence * repeats) == alone * repeats
    assert max(seen) <= 4096
    assert sum(seen) < 5 * 30_000
