"""nDCG, reciprocal rank and recall of ranked documents."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalith.eval import EvalError, Scorer, score_file

DOCUMENTS = [f"text, number {number}" for number in range(15)]
QUERY = st.tuples(st.permutations(DOCUMENTS), st.lists(st.sampled_from(DOCUMENTS), min_size=1, unique=True))


@settings(max_examples=30, derandomize=True)
@given(st.lists(QUERY, min_size=1, max_size=4))
def test_the_scores_are_those_of_the_formulas(queries):
    discounts, expected = 1 / np.log2(np.arange(2, 12)), []
    for ranking, relevant in queries:
        hits = np.isin(ranking[:10], relevant)
        ndcg = hits @ discounts / discounts[: len(relevant)].sum()
        expected.append([ndcg, (hits / np.arange(1, 11)).max(), hits.sum() / len(relevant), len(queries)])
    scores = Scorer("ndcg@10").score(*zip(*queries, strict=True))
    assert [scores[key] for key in ("ndcg@10", "mrr@10", "recall@10", "total")] == pytest.approx(
        np.mean(expected, 0)
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"pred": [7, 3, 3], "label": 3}\n{"pred": ["a b", "c"], "label": ["a b", "d"]}\n'),
        ("a.csv", "pred,label\n\"[7, 3, 3]\",3\n\"['a b', 'c']\",\"['a b', 'd']\"\n"),
    ],
)
def test_a_file_may_list_ids_or_texts_and_a_repeated_document_counts_once(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    report = score_file(tmp_path / name, scorer=Scorer("mrr@10"), bootstrap=10)
    assert (report["mrr@10"], report["recall@10"]) == (0.75, 0.75)


def test_a_query_without_a_relevant_document_is_named(tmp_path):
    rows = [{"pred": ["a"], "label": ["a"]}, {"pred": ["a"], "label": []}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(EvalError, match=r"line 2.*no relevant document"):
        score_file(tmp_path / "a.jsonl", scorer=Scorer("ndcg@10"))
