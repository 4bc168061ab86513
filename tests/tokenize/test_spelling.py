import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalith.tokenize import (
    build_tokenizer,
    changed_ids,
    find_unspellable,
    load_tokenizer,
    spacing_like,
    with_characters,
)
from megalith.tokenize.backends.pipeline import PipelineTokenizer
from tests.tokenize.conftest import corpus, trained


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    trained("SentencePieceTokenizer").save(folder)
    return build_tokenizer("SentencePieceTokenizer", model=folder / "tokenizer.model", extra_ids=3)


@given(st.lists(st.text("the<{}é中", min_size=1, max_size=5), min_size=1, max_size=4).map(" ".join))
def test_added_characters_come_back_with_their_spaces(pieces, text):
    found = find_unspellable(pieces, [text, "the"])
    assert (set(found.characters), found.texts) == (set(text) - set("the "), int(bool(found.characters)))
    grown = with_characters(pieces, found.characters)
    assert grown.decode(grown.encode(text)) == text


@pytest.mark.parametrize("type", ["SentencePieceTokenizer", "BertWordPieceCase"])
def test_added_characters_change_no_other_id_and_are_saved(pieces, type, tmp_path):
    original = pieces if type == "SentencePieceTokenizer" else trained(type)
    with_characters(original, "<ß").save(tmp_path)
    grown = load_tokenizer(tmp_path)
    assert changed_ids(original, grown) is None
    assert grown.encode_batch(corpus()) == original.encode_batch(corpus())
    assert (grown.sentinel_ids, grown.template([7])) == (original.sentinel_ids, original.template([7]))
    assert grown.decode(grown.encode("theß < the")) == "theß < the"


@pytest.mark.parametrize("text", ["the boat .", "the boat."])
def test_decoding_spaces_punctuation_as_the_targets_do(pieces, text):
    for tokenizer in (trained("BertWordPieceLowerCase"), PipelineTokenizer(pieces._pipeline(), tidy=True)):
        fitted = spacing_like(tokenizer, [text])
        assert fitted.decode(tokenizer.encode(text)) == text
        assert fitted.fingerprint == tokenizer.fingerprint


def test_what_counts_as_other_ids(tmp_path):
    def wordpiece(tokens, type="BertWordPieceLowerCase"):
        (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", *tokens.split()]))
        return build_tokenizer(type, vocab_file=tmp_path / "vocab.txt")

    original = wordpiece("[unused0] fog sea ##fog")
    for same in ("[unused0] fog sea ##fog seafog", "gull fog sea ##fog", "[unused0] fog sea"):
        assert changed_ids(original, wordpiece(same)) is None
    assert changed_ids(original, wordpiece("[unused0] sea fog ##fog")) == "id 4 is 'sea', not 'fog'"
    assert "becomes [0]" in changed_ids(original, wordpiece("[unused0] fog sea ##fog", "BertWordPieceCase"))


def test_a_lone_string_is_one_text(pieces):
    assert pieces.encode_batch("the boat") == [pieces.encode("the boat")]
