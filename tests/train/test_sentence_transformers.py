"""sentence-transformers' folders: what is read from them, what is refused, and that the peer agrees both ways."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from megalith import models
from megalith.train import Predictor, TrainError, convert, evaluate
from tests.support import hub, megalith, shared
from tests.train import retrieval
from tests.train.retrieval import PAIRS, QUERIES, TOKENIZER, tune

TEXTS = [row["positive"] for row in QUERIES[:5]]
DENSE = {"linear.weight": torch.linspace(-1, 1, 96).view(6, 16).sin(), "linear.bias": torch.arange(6) / 9}
MODULES = ("Transformer", "Pooling", "Dense", "Normalize")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = retrieval.write_files(tmp_path_factory.mktemp("sentence_transformers"))
    config = retrieval.CONFIGS["bert"].model_copy(
        update={"token_head_layers": 0, "sentence_head_layers": 0, "pooler": True}
    )
    models.save_hf_model(config, models.initial_weights(config), folder / "bare")
    TOKENIZER.save_for_transformers(folder / "bare", encoder=True)
    return folder


def sentence_folder(files, folder, changes=None, modules=MODULES, transformer=""):
    """The bare encoder with modules in the old layout. `changes` replace some of each file's keys."""
    shutil.copytree(files / "bare", folder / transformer)
    listed = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}" if n else transformer,
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(modules)
    ]
    contents = {
        f"./{transformer}/sentence_bert_config.json": {"max_seq_length": 9, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": {"query": "the ", "v1.2": "a "}},
        "1_Pooling/config.json": {"word_embedding_dimension": 16, "pooling_mode_max_tokens": True},
        "2_Dense/config.json": {
            "in_features": 16,
            "out_features": 6,
            "activation_function": "torch.nn.modules.activation.Tanh",
        },
    }
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content | (changes or {}).get(name.removeprefix(".//"), {})))
    (folder / "modules.json").write_text(json.dumps(listed))
    save_file(DENSE, folder / "2_Dense" / "model.safetensors")
    return folder


@pytest.mark.parametrize("transformer", ["", "0_Transformer"])
def test_a_folder_gives_its_modules_vectors_and_keeps_them_through_conversions(transformer, files, tmp_path):
    source, bare = (
        sentence_folder(files, tmp_path / "source", transformer=transformer),
        models.load_model(files / "bare"),
    )
    ids = [TOKENIZER.template(TOKENIZER.encode(f"a {text}")[:7]) for text in TEXTS]
    pooled = torch.stack([bare.hidden_states(torch.tensor([one]))[0].amax(0) for one in ids])
    expected = F.normalize(F.linear(pooled, *DENSE.values()).tanh())
    convert(source, tmp_path / "native")
    convert(tmp_path / "native", tmp_path / "back", to="hf")
    for name in ("source", "native", "back"):
        torch.testing.assert_close(
            torch.tensor(Predictor(tmp_path / name).predict(TEXTS, prompt="v1.2")), expected
        )
    assert models.read_weights(tmp_path / "back").keys() == models.read_weights(source).keys()


@pytest.mark.parametrize(
    ("changes", "modules", "named"),
    [
        ({"1_Pooling/config.json": {"pooling_mode": "weightedmean"}}, MODULES, "weightedmean"),
        (
            {"1_Pooling/config.json": {"pooling_mode_cls_token": True}},
            MODULES,
            "max_tokens with pooling_mode_cls",
        ),
        ({"1_Pooling/config.json": {"include_prompt": False}}, MODULES, "include_prompt"),
        ({"2_Dense/config.json": {"activation_function": "mine.Tanh"}}, MODULES, "mine.Tanh"),
        ({"config_sentence_transformers.json": {"similarity_fn_name": "manhattan"}}, MODULES, "manhattan"),
        ({"sentence_bert_config.json": {"query_length": 4}}, MODULES, "query_length"),
        ({}, ("Transformer", "Pooling", "LayerNorm"), "LayerNorm"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, modules, named, files, tmp_path):
    source = sentence_folder(files, tmp_path / "source", changes, modules)
    for command in (["predict", source, "--text", "a"], ["convert", source, tmp_path / "new"]):
        result = megalith(*command)
        assert result.exit_code == 2 and named in result.stderr
    with pytest.raises(TrainError, match=named):
        tune(tmp_path / "run", files, f"init_from={source}")
    assert models.read_config(source) == models.read_config(files / "bare")


def test_another_task_starts_from_such_a_folder_as_from_the_bare_model(files, tmp_path):
    runs = [
        tune(
            tmp_path / f"run_{start.name}",
            files,
            f"init_from={start}",
            kind="classification",
            file="pairs.csv",
        )
        for start in (files / "bare", sentence_folder(files, tmp_path / "source"))
    ]
    torch.testing.assert_close(runs[0].weights, runs[1].weights, rtol=0, atol=0)


def test_training_keeps_the_modules_and_trains_the_dense_layer(files, tmp_path):
    source = sentence_folder(files, tmp_path / "source")
    run = tune(tmp_path / "run", files, f"init_from={source}", "data.normalize=false")
    before, after = (models.read_config(folder).head for folder in (source, run.folder / "model"))
    assert after == before.model_copy(
        update={"embedding": before.embedding.model_copy(update={"normalize": False})}
    )
    assert 0 < (run.weights["head.dense.0.weight"] - DENSE["linear.weight"]).abs().max() < 0.05


@pytest.mark.slow
class TestBesideThePeer:
    @pytest.fixture
    def peer(self):
        return pytest.importorskip("sentence_transformers")

    def assert_same_vectors(self, theirs, ours, texts=TEXTS):
        ours = Predictor(ours)
        for prompt, encode in (
            (None, theirs.encode),
            ("query", theirs.encode_query),
            ("document", theirs.encode_document),
        ):
            np.testing.assert_allclose(ours.predict(texts, prompt=prompt), encode(texts), atol=1e-5)

    @pytest.mark.parametrize(
        ("start", "overrides", "to"),
        [
            ("modules", [], "hf"),
            ("modules", ["lora.rank=2"], "peft"),
            ("gpt", ["data.query_prompt='the '", "data.max_length=8"], "hf"),
            ("bert", ["data.pooling=first", "data.normalize=false", "data.document_prompt='a '"], "hf"),
        ],
    )
    def test_an_export_gives_the_same_vectors_there_and_back(
        self, peer, start, overrides, to, files, tmp_path
    ):
        start = sentence_folder(files, tmp_path / start) if start == "modules" else files / start
        run = tune(tmp_path / "run", files, f"init_from={start}", *overrides)
        convert(run.folder, tmp_path / "export", to=to)
        theirs = peer.SentenceTransformer(str(tmp_path / "export"), device="cpu")
        theirs.save(str(tmp_path / "new_layout"), create_model_card=False)
        for ours in ("run", "export", "new_layout"):
            self.assert_same_vectors(theirs, tmp_path / ours)

    def test_lower_case_a_default_prompt_and_truncate_dim_are_honoured(self, peer, files, tmp_path):
        changes = {
            "sentence_bert_config.json": {"do_lower_case": True},
            "config_sentence_transformers.json": {"default_prompt_name": "v1.2", "truncate_dim": 4},
        }
        source = sentence_folder(files, tmp_path / "source", changes)
        cased = json.loads((source / "tokenizer.json").read_text()) | {"normalizer": None}
        (source / "tokenizer.json").write_text(json.dumps(cased))
        texts = [text.upper() for text in TEXTS]
        self.assert_same_vectors(peer.SentenceTransformer(str(source), device="cpu"), source, texts)

    @pytest.mark.parametrize(("overrides", "to"), [([], "hf"), (["lora.rank=2"], "peft")])
    def test_a_reranker_gives_the_same_scores_as_a_cross_encoder(self, peer, overrides, to, files, tmp_path):
        run = tune(
            tmp_path / "run",
            files,
            f"init_from={files}/bare",
            "data.max_length=12",
            *overrides,
            kind="reranking",
        )
        convert(run.folder, tmp_path / "export", to=to)
        theirs, pairs = (
            peer.CrossEncoder(str(tmp_path / "export"), device="cpu"),
            [pair[:2] for pair in PAIRS],
        )
        theirs.save(str(tmp_path / "new_layout"), create_model_card=False)
        for ours in ("run", "export", "new_layout"):
            np.testing.assert_allclose(
                Predictor(tmp_path / ours).predict(pairs), theirs.predict(pairs), atol=1e-5
            )

    def test_published_models_give_their_own_vectors_and_scores(self, peer, tmp_path):
        texts = [
            "How many people live in Berlin?",
            "Berlin has 3.5 million inhabitants. " * 90,
            "",
            "Café 東京",
        ]
        name = hub("sentence-transformers/all-MiniLM-L6-v2")
        convert(name, tmp_path / "native")
        for ours in (name, tmp_path / "native"):
            self.assert_same_vectors(peer.SentenceTransformer(name, device="cpu"), ours, texts)
        name, pairs = hub("cross-encoder/ms-marco-MiniLM-L6-v2"), [(texts[0], text) for text in texts[1::2]]
        expected = peer.CrossEncoder(name, device="cpu").predict(pairs)
        np.testing.assert_allclose(Predictor(name).predict(pairs), expected, atol=1e-4)

    def test_minilm_has_its_published_score_on_sts_b(self):
        file = shared("data/stsb/stsb-en-test.csv")
        scores = evaluate(hub("sentence-transformers/all-MiniLM-L6-v2"), file)
        assert (scores["spearman"], scores["total"]) == (pytest.approx(0.8203, abs=5e-4), 1379)
