"""A spreadsheet's empty rows are no examples; unanswerable questions are."""

import pytest


def command(predictions, references=None, options=""):
    """The arguments and files. A slash ends a line, and a file without a header is plain text."""
    files = {
        f"{stem}.{'csv' if 'pred' in text or 'label' in text else 'txt'}": text.replace("/", "\r\n")
        for stem, text in (("p", predictions), ("r", references))
        if text
    }
    return f"{' --references '.join(files)} {options}", files


def outcome(report, *arguments):
    """The numbers of right answers and of examples."""
    result = report(*command(*arguments))
    assert not result["stderr"]
    return round(result["exact_match"] * result["total"] / 100), result["total"]


@pytest.mark.parametrize("separator", ",;\t|")
def test_empty_rows_anywhere_are_left_out(report, separator):
    table = ',/pred,label/,/x,x/ , /"",""//y,z/,/,/'.replace(",", separator)
    assert outcome(report, table) == (1, 2)


@pytest.mark.parametrize(
    ("predictions", "references"),
    [
        ("pred,label,,/x,x,,/y,z,,/,,,/,,,/", None),
        ("id,pred,label/1,x,x/,,/2,y,z/,,/", None),
        ("id,input,pred,label/1,Who?,x,x/2,Why?,y,z/3,,,/4,,,/", None),
        ("#,pred,label/1,x,x/2,y,z/3,,/4,,/", None),
        (",pred,label,/0,x,x,/1,y,z,/2,,,/", None),
        ("pred,label,same/x,x,TRUE/y,z,FALSE/,,TRUE/,,TRUE/", None),
        ("pred/x/y///", "label/x/z////"),
        ("pred/x//y/", "label/x//z/"),
        ("x/y/", "label/x//z///"),
        ("pred//x/y//", "x/z/"),
        ("id,pred/2,y/1,x/,/,/", "id,label/1,x/,/2,z/3,/4,/"),
        ("id,pred/1,x/2,y/3,/4,/", "id,label/1,x/2,z/"),
    ],
)
def test_padding_is_left_out(report, predictions, references):
    assert outcome(report, predictions, references) == (1, 2)


@pytest.mark.parametrize(
    ("predictions", "references"),
    [
        ("id,pred,label/1,x,x/2,,/3,y,z/", None),
        ("id,pred,label/q1,,/q2,,/q3,y,z/,,/", None),
        ("id,pred,label/5ad3f,y,z/5ad4e,,/5ad5a,,/", None),
        ("input,pred,label/Who?,y,z/Why?,,/Why?,,/,,/", None),
        ("pred,label/x,x/y,z/,[]/,/", None),
        ("x//y/", "x//z/"),
        ("x//y/", "label/x//z///"),
        ("pred/x//y///", "x/z/y/"),
        ("id,pred/2,/1,x/3,y/", "id,label/1,x/2,/3,z/"),
    ],
)
def test_real_examples_stay(report, predictions, references):
    assert outcome(report, predictions, references) == (2, 3)


@pytest.mark.parametrize(
    ("predictions", "references", "skipped", "scored"),
    [
        ("id,pred,label/1,x,x/2,y,z/3,,/4,,/", None, (1, 2), (3, 4)),
        ("id,pred,label/q1,y,z/q2,,/q3,,/q4,,/q5,,/", None, (0, 1), (4, 5)),
        ("pred,label/x,x/,/y,/", None, (1, 2), (2, 3)),
        ("#,pred,label/1,x,x/2,,/3,y,z/", None, (1, 2), (2, 3)),
        ("id,pred,label/1,x,x/2,y,z/3,,/,,/", None, (1, 2), (2, 3)),
        ("id,input,pred,label/1,Who?,x,x/2,,,/3,Why?,y,z/", None, (1, 2), (2, 3)),
        (",pred,label/0,x,x/1,y,/2,,/", None, (1, 2), (2, 3)),
        ("x/y//", "x/z//", (1, 2), (2, 3)),
        ("x/y//", "x///", (1, 2), (2, 3)),
        ("pred/x//y/", "label/x/y//", (2, 2), (1, 3)),
    ],
)
def test_where_either_could_be_meant_the_user_says(run, report, predictions, references, skipped, scored):
    result = run(*command(predictions, references))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "--empty-rows skip" in result.stderr
    assert outcome(report, predictions, references, "--empty-rows skip") == skipped
    assert outcome(report, predictions, references, "--empty-rows score") == scored


def test_a_class_is_never_empty(report):
    result = report("p.csv --metric accuracy", {"p.csv": "id,pred,label\n1,1,1\n2,,\n3,0,1\n4,,\n5,,\n"})
    assert (result["accuracy"], result["total"]) == (0.5, 2)


@pytest.mark.parametrize(
    ("table", "message"),
    [("pred,label/,/,/", "only empty rows"), ("pred,label/x,/y,/", "every label is empty")],
)
def test_a_table_without_answers_is_refused(run, table, message):
    result = run(*command(table))
    assert result.exit_code == 2
    assert message in result.stderr
