from megalith.tokenize import build_tokenizer, load_tokenizer
from tests.support import FIXTURES, hub
from tests.tokenize.conftest import CLASSIC_FILES, TRAINABLE_SIZES, trained

VOCAB = FIXTURES / "text/wordpiece_vocab.txt"


def built(type, folder, **options):
    return build_tokenizer(
        type, **{key: folder / name for key, name in CLASSIC_FILES[type].items()}, **options
    )


def test_loading_and_additions_make_no_difference(type, tmp_path):
    trained(type).save(tmp_path)
    load_tokenizer(tmp_path, extra_ids=3).save(tmp_path / "extended")
    twins = [load_tokenizer(tmp_path / "extended"), built(type, tmp_path, extra_ids=5)]
    twins.append(built(type, tmp_path / "extended"))
    if type != "JiebaBPETokenizer":  # Its one file does not say that Jieba comes first.
        twins.append(load_tokenizer(tmp_path / next(iter(CLASSIC_FILES[type].values()))))
    assert {twin.fingerprint for twin in twins} == {trained(type).fingerprint}
    assert {twin.behaviour for twin in twins} == {trained(type).behaviour}


def test_vocabulary_casing_merges_and_jieba_make_a_difference(tmp_path):
    trained("GPT2BPETokenizer").save(tmp_path)
    merges = tmp_path / "merges.txt"
    merges.write_text("\n".join(merges.read_text().splitlines()[:-20]))
    trained("JiebaBPETokenizer").save(tmp_path / "jieba")
    others = [built("GPT2BPETokenizer", tmp_path), load_tokenizer(tmp_path / "jieba/tokenizer.json")]
    others += [build_tokenizer(f"BertWordPiece{case}", vocab_file=VOCAB) for case in ("LowerCase", "Case")]
    everyone = [*map(trained, TRAINABLE_SIZES), *others]
    assert len({tokenizer.fingerprint for tokenizer in everyone}) == len(everyone)


def test_t5_is_the_same_from_either_engine():
    from huggingface_hub import hf_hub_download

    name = hub("google-t5/t5-small")
    pieces = build_tokenizer("SentencePieceTokenizer", model=hf_hub_download(name, "spiece.model"))
    assert pieces.fingerprint == load_tokenizer(name).fingerprint
    assert pieces.behaviour == load_tokenizer(name).behaviour


def test_fingerprints_that_users_have_stored_stay_valid():
    assert load_tokenizer(VOCAB).fingerprint == "eca22324950f28b82e19d8bd01c39a58"
    assert load_tokenizer(VOCAB).behaviour == "1-9c1dfcccb5d58b82d85c8d456cad327a"
