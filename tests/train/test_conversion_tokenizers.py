"""Old checkpoints' tokenizers have the ids that NeMo and Megatron-LM gave them."""

import io
import json
import tarfile

import pytest
import sentencepiece
import torch
import yaml

from megalith.models import read_config
from megalith.tokenize import load_tokenizer, train_tokenizer
from megalith.train import convert
from tests.models import nemo
from tests.tokenize.conftest import corpus

PIECES = 70
PACKED = f"{'0f' * 16}_spiece.model"
SENTENCEPIECE = {"library": "sentencepiece", "model": f"nemo:{PACKED}", "num_sentinel_tokens": 3}
GOOGLES = SENTENCEPIECE | {"add_sentinel_tokens_first": True, "add_sentinel_tokens_in_reverse_order": True}


@pytest.fixture(scope="module")
def pieces():
    """With the special ids of Google's T5."""
    model = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()), model_writer=model, vocab_size=PIECES, minloglevel=2, **ids
    )
    return {PACKED: model.getvalue()}


def converted(folder, write, name, rows=128, **changes):
    """The tokenizer and config of a fixture with a larger, padded vocabulary."""
    state = {
        key: torch.zeros(rows, *value.shape[1:]) if "word_emb" in key or "tokens_head" in key else value
        for key, value in nemo.weights(name).items()
    }
    convert(write(folder, name, state=state, **changes), folder / "new")
    return load_tokenizer(folder / "new"), read_config(folder / "new")


def additions(tokenizer, own=PIECES):
    return " ".join(tokenizer.id_to_token(i) for i in range(own, tokenizer.vocab_size))


def test_a_t5_that_nemo_pretrained(tmp_path, pieces):
    tokenizer, config = converted(tmp_path, nemo.write_nemo, "t5", files=pieces, tokenizer=SENTENCEPIECE)
    assert additions(tokenizer) == "<cls> <sep> <mask> <bos> <extra_id_0> <extra_id_1> <extra_id_2>"
    assert (config.vocab_size, config.decoder_start_id) == (PIECES + 7, PIECES + 3)


def test_nemos_copy_of_googles_t5_and_its_way_back(tmp_path, pieces):
    tokenizer, config = converted(
        tmp_path, nemo.write_nemo, "t5_hf_converted", files=pieces, tokenizer=GOOGLES
    )
    assert additions(tokenizer) == "<extra_id_2> <extra_id_1> <extra_id_0> <cls> <sep> <mask> <bos>"
    assert (config.decoder_start_id, tokenizer.pad_id, tokenizer.template([9])) == (0, 0, [9, 1])
    convert(tmp_path / "new", tmp_path / "back.nemo")
    with tarfile.open(tmp_path / "back.nemo") as archive:
        section = yaml.safe_load(archive.extractfile("./model_config.yaml"))["tokenizer"]
        assert archive.extractfile(section.pop("model").replace("nemo:", "./")).read() == pieces[PACKED]
    assert section.items() >= GOOGLES.items() - {("model", GOOGLES["model"])}


@pytest.mark.parametrize(
    ("pairs", "before", "after"),
    [({}, [PIECES + 6], [1]), ({"replace_bos_with_pad": True, "add_eos_to_input": False}, [0], [])],
)
def test_a_t5_that_nemo_fine_tuned_keeps_its_way_of_framing_inputs(tmp_path, pieces, pairs, before, after):
    data = {"train_ds": {"max_src_seq_length": 40, "max_tgt_seq_length": 9, **pairs}}
    _, config = converted(
        tmp_path, nemo.write_nemo, "t5_hf_converted", files=pieces, tokenizer=GOOGLES, data=data
    )
    prompts = json.loads((tmp_path / "new" / "prompts.json").read_text())
    assert [prompts[key] for key in ("before", "after", "max_length", "max_new_tokens")] == [
        before,
        after,
        40,
        9,
    ]
    assert [config.decoder_start_id] == before


def test_megatron_lms_t5_has_its_own_bos_and_eos(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\na\n")
    named = {"tokenizer_type": "BertWordPieceLowerCase", "vocab_file": "vocab.txt", "vocab_extra_ids": 2}
    tokenizer, config = converted(tmp_path, nemo.write_megatron, "t5", **named)
    assert additions(tokenizer, 5) == "[BOS] [EOS] <extra_id_0> <extra_id_1>"
    assert (config.decoder_start_id, tokenizer.eos_id, tokenizer.encode("A")) == (5, 6, [4])


def test_gpt2s_packed_files(tmp_path):
    original = train_tokenizer("GPT2BPETokenizer", corpus(), 300)
    original.save(tmp_path / "files")
    names = {"vocab_file": "vocab.json", "merge_file": "merges.txt"}
    files = {f"{'ab' * 16}_{name}": (tmp_path / "files" / name).read_bytes() for name in names.values()}
    section = {"library": "megatron", "type": "GPT2BPETokenizer"} | {
        key: f"nemo:{member}" for key, member in zip(names, files, strict=True)
    }
    tokenizer, config = converted(tmp_path, nemo.write_nemo, "gpt", 384, files=files, tokenizer=section)
    assert (tokenizer.fingerprint, config.vocab_size) == (original.fingerprint, 300)
