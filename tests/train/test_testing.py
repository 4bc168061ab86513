"""`megalith test` for GPT and T5, and on published models beside transformers."""

import json
import math

import pytest
import torch

from megalith.indexed_data import IndexedDataset, read_conll
from megalith.train import Predictor, TrainError, check, evaluate
from tests.support import hub, megalith, shared
from tests.train.labelled import WORDS, read_lines, write_lines, write_table

TEXT = " ".join(WORDS[(n * n) % 7] for n in range(45))
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@torch.no_grad()
def logits_of(model, ids):
    return model.logits(torch.tensor([ids]))[0]


def summed_loss(model, ids, window, stride):
    """Token by token, each in the first window that has it after some other."""
    total = 0.0
    for place in range(1, len(ids)):
        start = next(s for s in range(0, place, stride) if place < s + window + (stride == window))
        total -= logits_of(model, ids[start:place])[-1].log_softmax(0)[ids[place]].item()
    return total


@pytest.mark.parametrize(("window", "stride"), [(32, None), (8, 3), (8, 8)])
def test_each_token_of_each_document_is_scored_once(baseline, tmp_path, window, stride):
    folder, texts = baseline("gpt").folder, [TEXT, "", TEXT[:20]]
    predictor, file = Predictor(folder), write_lines(tmp_path / "a.jsonl", [{"body": text} for text in texts])
    documents = [ids for ids in predictor.tokenizer.encode_batch(texts) if ids]
    total = sum(summed_loss(predictor.model, ids, window, stride or window) for ids in documents)
    tokens, whole = sum(len(ids) - 1 for ids in documents), "".join(texts)
    assert evaluate(folder, file, columns={"text": "body"}, window=window, stride=stride) == pytest.approx(
        {
            "loss": total / tokens,
            "perplexity": math.exp(total / tokens),
            "word_perplexity": math.exp(total / sum(len(text.split()) for text in texts)),
            "bits_per_byte": total / math.log(2) / len(whole),
            "total": tokens,
            "documents": 2,
            "words": sum(len(text.split()) for text in texts),
            "bytes": len(whole),
        },
        rel=1e-4,
    )


def test_a_text_file_is_one_document_and_an_indexed_dataset_has_its_own(baseline, corpus, tmp_path):
    folder, dataset = baseline("gpt").folder, IndexedDataset(corpus / "sentences")
    (tmp_path / "a.txt").write_text(f"{TEXT}\n\n{TEXT}\n")
    assert evaluate(folder, tmp_path / "a.txt")["documents"] == 1
    scores = evaluate(folder, corpus / "sentences")
    assert (scores["documents"], scores["total"]) == (120, dataset.num_tokens - 120)
    for options, message in (
        ({"window": 33}, "--window"),
        ({"stride": 33}, "--stride"),
        ({"metric": "f1"}, "f1"),
    ):
        with pytest.raises(TrainError, match=message):
            evaluate(folder, tmp_path / "a.txt", **options)
    assert {"loss", "accuracy"} <= evaluate(baseline("bert").folder, tmp_path / "a.txt").keys()


def test_the_last_word_counts_only_if_all_its_tokens_are_the_likeliest(baseline, tmp_path):
    folder, output = baseline("gpt").folder, tmp_path / "out.jsonl"
    predictor, rows = Predictor(folder), []
    for word in WORDS:
        guess = predictor.tokenizer.id_to_token(
            int(logits_of(predictor.model, predictor.tokenizer.encode(word))[-1].argmax())
        )
        rows += [{"context": word, "continuation": one} for one in (guess, f"{guess}sss") if guess.isalpha()]
    assert rows
    scores = evaluate(folder, write_lines(tmp_path / "a.jsonl", rows), metric="last_word", predictions=output)
    assert (scores["accuracy"], scores["total"]) == (0.5, len(rows))
    assert (
        json.loads(megalith("eval", output, "--metric", "exact_string_match", "--json").stdout)[
            "exact_string_match"
        ]
        == 0.5
    )
    joined = write_lines(tmp_path / "b.jsonl", [{"text": " ".join(row.values())} for row in rows])
    assert evaluate(folder, joined, metric="last_word") == scores


def test_t5_reads_a_glue_table_by_templates_and_test_gives_its_validations_scores(run, configs, tmp_path):
    rows = [(n, WORDS[n], WORDS[n + 1], n % 2) for n in range(9)]
    file = write_table(
        tmp_path / "glue.tsv", ("index", "sentence1", "sentence2", "label"), *rows, delimiter="\t"
    )
    own = [f"data.{part}.{side}=null" for part in ("train", "validation") for side in ("sources", "targets")]
    own += [
        f"data.train.files={file}",
        f"data.validation.files=[{file},{file}]",
        "data.validation.metrics=[chrf,rouge1]",
    ]
    own += [
        "data.source_template='{2} and {sentence1}'",
        "data.columns.target=-1",
        f"data.target_names=[{WORDS[0]},{WORDS[1]}]",
    ]
    tuned, output = (
        run("pairs", *own, "validation.batches=null", "checkpoint.enabled=false"),
        tmp_path / "out.jsonl",
    )
    scores = evaluate(tuned.folder, file, metric="chrf", predictions=output)
    assert scores["chrf"] == tuned.rows[-1]["validation_chrf_dataloader0"]
    assert scores["loss"] == pytest.approx(tuned.rows[-1]["val_loss"], rel=1e-5)
    assert (
        "validation_rouge1_dataloader1" in tuned.rows[-1]
        and "validation_chrf_dataloader1" not in tuned.rows[-1]
    )
    expected = [(f"{second} and {first}", WORDS[label]) for _, first, second, label in rows]
    assert [(row["input"], row["label"]) for row in read_lines(output)] == expected
    assert (
        json.loads(megalith("predict", tuned.folder, "--input", file).stdout.splitlines()[0])["input"]
        == expected[0][0]
    )

    write_table(file, *((WORDS[0], "x", 0.96) for _ in range(9)), delimiter="\t")
    own = [
        configs["pairs"],
        *own[:6],
        "data.header=false",
        "data.target_template='{-1:.0f}'",
        f"run_dir={tmp_path}/new",
    ]
    assert f"→ ⟦{WORDS[1]}" in check([*own, f"data.target_names=[x,{WORDS[1]}]"])
    with pytest.raises(TrainError, match=r"glue\.tsv, line 1: the target '1' has no word"):
        check([*own, "data.target_names=[x]"])


def test_chats_get_the_loss_of_validation_and_predict_answers_them(baseline, tmp_path):
    rows = [{"prompt": f"{word} {WORDS[0]}", "response": f"{WORDS[1]} {word}"} for word in WORDS[:8]]
    file, output, folder = write_lines(tmp_path / "a.jsonl", rows), tmp_path / "out.jsonl", tmp_path / "run"
    data = [
        "data.kind=chat",
        f"data.train.files={file}",
        f"data.validation.files={file}",
        "precision.dtype=fp32",
    ]
    short = ["duration.steps=2", "batch.global_size=2", "log.tensorboard=false", f"run_dir={folder}"]
    short.append("checkpoint.enabled=false")
    assert "no chat template" in megalith("predict", baseline("gpt").folder, "--chat", "--text", "a").stderr
    trained = json.loads(megalith("train", f"init_from={baseline('gpt').folder}", *data, *short).stdout)
    scores = evaluate(folder, file, predictions=output, max_new_tokens=4)
    assert (scores["loss"], scores["total"]) == (pytest.approx(trained["val_loss"], rel=1e-5), 8)
    asked = write_lines(
        tmp_path / "b.jsonl", [{"messages": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    )
    for source in (file, asked):
        lines = megalith(
            "predict", folder, "--chat", "--input", source, "--max-new-tokens", 4
        ).stdout.splitlines()
        assert [json.loads(line)["pred"] for line in lines] == [row["pred"] for row in read_lines(output)]
    with pytest.raises(TrainError, match="a prompt and its response, not both"):
        evaluate(folder, file, columns={"messages": "prompt", "prompt": "prompt"})


@pytest.mark.slow
@torch.no_grad()
def test_distilgpt2_has_the_perplexity_of_transformers_sliding_window(tmp_path):
    import transformers

    name, text = (
        hub("distilbert/distilgpt2"),
        shared("data/wikitext-2/test-raw-joined.txt").read_text()[:2500],
    )
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model, total, done = transformers.AutoModelForCausalLM.from_pretrained(name), 0.0, 1
    for start in range(0, ids.numel() - 128, 128):
        labels = ids[:, start : start + 256].clone()
        labels[:, : done - start] = -100
        total += model(ids[:, start : start + 256], labels=labels).loss.item() * int((labels >= 0).sum())
        done = start + labels.numel()
    (tmp_path / "a.txt").write_text(text)
    scores = evaluate(name, tmp_path / "a.txt", window=256, stride=128)
    assert scores["total"] == done - 1 == ids.numel() - 1
    assert scores["perplexity"] == pytest.approx(math.exp(total / scores["total"]), abs=1e-3)


@pytest.mark.slow
@torch.no_grad()
def test_published_classifiers_and_taggers_predict_as_in_transformers(tmp_path):
    import transformers

    sentences = [row.values[0] for row in read_conll(shared("data/wnut17/emerging.dev.conll"))][:30]
    texts, output = [" ".join(words) for words in sentences], tmp_path / "out.jsonl"
    evaluate(
        hub(SST2),
        write_table(tmp_path / "a.csv", ("text", "label"), *((t, 1) for t in texts)),
        predictions=output,
    )
    assert [(row["pred"], row["score"]) for row in read_lines(output)] == [
        (one["label"], pytest.approx(one["score"], abs=1e-4))
        for one in transformers.pipeline("text-classification", SST2)(texts)
    ]
    name = hub("dslim/bert-base-NER")
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        sentences, is_split_into_words=True, padding=True, return_tensors="pt"
    )
    tags = model(**batch).logits.argmax(2).tolist()
    for row, found in enumerate(Predictor(name).predict(sentences)):
        firsts = [batch.word_to_tokens(row, word).start for word in range(len(found))]
        assert found == [model.config.id2label[tags[row][first]] for first in firsts]
