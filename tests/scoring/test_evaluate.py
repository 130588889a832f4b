import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from support import log_softmax, oracle_logits

from gpt2kit.data.tables import table_of
from gpt2kit.scoring.items import Columns, read_items

CONTEXT = "Tea: The kettle is on the stove, and the water is nearly hot. The man"
ITEMS = [
    (CONTEXT, ["pours it.", "unquestionably disappears", "is a cat or a dog"], 0),
    (CONTEXT + " then", ["naps", "fills the café\u2019s pot", "a b c"], 2),
    ("One and one make", ["two", "extraordinarily", "x y"], 1),
]
HELLASWAG = "\n".join(json.dumps(dict(zip(("ctx", "endings", "label"), item, strict=True))) for item in ITEMS)


def json_rows(result):
    status, out, err = result
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


def continuation(lm, oracle, context, text):
    """As lm-evaluation-harness does it: the two are encoded together, and cut where the context ends."""
    tokens, start = lm.tokenizer.encode(context + text), len(lm.tokenizer.encode(context))
    return log_softmax(oracle_logits(oracle, tokens))[range(start - 1, len(tokens) - 1), tokens[start:]]


def test_answers_follow_the_harness(run, lm, oracle):
    answers = json_rows(run("evaluate", "a.jsonl", HELLASWAG, "--per-item", "--json"))
    for answer, (context, endings, label) in zip(answers, ITEMS, strict=True):
        logprobs = [continuation(lm, oracle, context, f" {ending}") for ending in endings]
        sums = np.array([own.sum() for own in logprobs])
        assert answer["logprobs"] == pytest.approx(sums, abs=1e-3)
        assert (answer["label"], answer["predicted"]) == (label, sums.argmax())
        assert answer["predicted_norm"] == (sums / list(map(len, endings))).argmax()
        assert answer["predicted_token_norm"] == np.argmax([own.mean() for own in logprobs])

    [totals] = json_rows(run("evaluate", "a.jsonl", HELLASWAG, "--json"))
    assert totals["items"] == 3
    for rule in ("", "_norm", "_token_norm"):
        right = sum(answer[f"predicted{rule}"] == answer["label"] for answer in answers)
        assert (totals[f"correct{rule}"], totals[f"accuracy{rule}"]) == (right, right / 3)
    assert f"{totals['accuracy']:.2%}" in run("evaluate", "a.jsonl", HELLASWAG)[1]


def test_each_sentence_of_a_pair_follows_the_start_token(run, lm, oracle):
    pair = {"sentence_good": "Ann saw herself.", "sentence_bad": "Ann saw themselves."}
    [answer] = json_rows(run("evaluate", "a.jsonl", json.dumps(pair), "--per-item", "--json"))
    expected = [continuation(lm, oracle, "<|endoftext|>", text).sum() for text in pair.values()]
    assert (answer["label"], answer["logprobs"]) == (0, pytest.approx(expected, abs=1e-3))


def test_a_limit_and_several_models(run, tiny_folder):
    out = run("evaluate", "a.jsonl", HELLASWAG, "--limit", 2, "-m", f"{tiny_folder}/", "--per-item")[1]
    rows = [(row["model"], row["row"]) for row in csv.DictReader(io.StringIO(out))]
    assert rows == [(f"{tiny_folder}{end}", number) for end in ("", "/") for number in "12"]


@pytest.mark.parametrize(
    "spell",
    [
        lambda context, choices, label: {"Question": context, "choices": choices, "answer": choices[label]},
        lambda context, choices, label: {"context": context, "options": json.dumps(choices), "label": label},
        lambda context, choices, label: {
            "question": context,
            **{name: choices["ABC".index(name)] for name in "CBA"},
            "answer": "abc"[label],
        },
        lambda context, choices, label: {
            "context": f" {context} ",
            **{f"choice_{n}": choice for n, choice in enumerate([*choices, ""], 1)},
            "label": label + 1.0,
        },
    ],
)
def test_other_layouts_give_the_same_answers(run, spell):
    table = pd.DataFrame(spell(*item) for item in ITEMS).to_csv(index=False, sep=";")
    expected = json_rows(run("evaluate", "a.jsonl", HELLASWAG, "--per-item", "--json"))
    assert json_rows(run("evaluate", "a.csv", table, "--per-item", "--json")) == expected


def test_hellaswag_s_own_file_is_worded_as_the_harness_words_it():
    record = {
        "activity_label": "Home",
        "ctx_a": "[header] How to boil water [title] Fill a kettle. [step] Use the tap.",
        "ctx_b": "the man",
        "ctx": "As it stands",
        "endings": ["[substeps] Wait.", "Go. [title] Rest."],
        "label": "1",
    }
    [item] = read_items(table_of([record], "items"), Columns())
    assert item.context == "Home: How to boil water. Fill a kettle. Use the tap. The man"
    assert (item.choices, item.label) == ([" Wait.", "Go.. Rest."], 1)
    [item] = read_items(table_of([record], "items"), Columns(context="ctx"))
    assert (item.context, item.choices) == (record["ctx"], record["endings"])


def test_columns_and_labels_can_be_stated_and_empty_rows_are_counted(run):
    table = "stem,x,y,key\nOne and one make,two,ten,1\nNo key,a,b,\n"
    names = ["--context-column=stem", "--choice-column=x", "--choice-column=y", "--label-column=key"]
    result = run("evaluate", "a.csv", table, *names, "--label-format", "1", "--per-item", "--json")
    assert [answer["label"] for answer in json_rows(result)] == [0]
    assert "left out 1 row" in result[2]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("context,a,b,label\nx,p,q,1\n", (), "pass --label-format 0 or 1"),
        ("context,a,b,label\nx,1,0,0\n", (), "pass --label-format 0 or text"),
        ("context,a,b,label\nx,p,q,0\nx,p,q,2\n", (), "line 3: the label '2' names none of the 2 choices"),
        ("context,a,b,label\nx,p,q,0\n", ("--label-format", "roman"), "must be 0, 1, letter or text"),
        ("context,a,b,c,d,label\nx,p,q,,r,0\n", (), "line 2: an item needs at least two choices"),
        ("context,choices,label\nx,p or q,0\n", (), "line 2: 'choices' is not a list"),
        ("context,choices,label\nx,['p' 'q' 'r'],0\n", (), "line 2"),
        ("context,label\nx,0\n", (), "has no choices"),
        ("text,label\nx,0\n", (), "has no context column"),
        ('{"ctx": "x", "endings": ["p", "q"]}', (), "has no label column"),
        ('{"ctx": "x", "endings": ["p", "q"], "label": 2}', (), "line 1: the label '2'"),
        (HELLASWAG, ("--limit", 0), "--limit must be"),
    ],
    ids=range(12),
)
def test_mistakes_get_one_line(run, content, options, message):
    status, out, err = run("evaluate", "a.csv", content, *options)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_choices_may_have_their_own_names_in_each_item():
    records = [
        {"question": "Which?", "choices": {"text": ["x", "y", "z"], "label": list(names)}, "answerKey": key}
        for names, key in (("ABC", "C"), ("123", "1"))
    ]
    assert [item.label for item in read_items(table_of(records, "items"), Columns())] == [2, 0]
