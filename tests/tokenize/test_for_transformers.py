"""What `save_for_transformers` writes gives our ids under AutoTokenizer."""

import io

import pytest
import sentencepiece
from transformers import AutoTokenizer

from megalith.tokenize import TokenizerError, load_tokenizer
from tests.tokenize.conftest import corpus, trained

TEXTS = [
    *corpus()[:5],
    "",
    "  Two  spaces\tand a tab ",
    "Café naïve ﬁn ① 灯塔\nnext",
    "a<mask> [MASK] <|endoftext|> b",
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


def test_sentencepiece_bpe_with_bytes_as_llama_has_it(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    assert_same_ids(load_tokenizer(tmp_path), tmp_path / "out")


def test_the_frame_the_length_and_token_types_can_be_chosen(tmp_path):
    tokenizer = trained("BertWordPieceCase")
    tokenizer.save_for_transformers(tmp_path, max_length=4, around=([], [7]))
    assert dict(AutoTokenizer.from_pretrained(tmp_path)(corpus()[0], truncation=True)) == {
        "input_ids": [*tokenizer.encode(corpus()[0])[:3], 7],
        "attention_mask": [1] * 4,
    }
    tokenizer.save_for_transformers(tmp_path, token_types=True)
    assert AutoTokenizer.from_pretrained(tmp_path)("a", "a").token_type_ids == [0, 0, 0, 1, 1]
