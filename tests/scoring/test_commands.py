import csv
import io
import json
import math
import re
import sys

import pytest
from support import oracle_logits

from gpt2kit.cli import progress

EOT = "<|endoftext|>"
STORY = "The café\u2019s owner said no.\n\nIt was a long day.\n"
TABLE = 'item,sentence,bits\n=a,"Well, =1+1 café",x\nb,,y\nc,Go,z\n'


@pytest.fixture
def run(cli, tiny_folder, tmp_path):
    def run(verb, name, text, *options, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return cli(verb, tmp_path / name, "-m", tiny_folder, "--device", "cpu", *options)

    return run


def csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def json_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_summary_names_its_units(run, lm):
    score = lm.score(STORY, "Once", 7)
    status, out, err = run("score", "a.txt", STORY, "--context", "Once", "--stride", 7)
    assert (status, err) == (0, "")
    assert f"perplexity per token  {score.perplexity:,.3f}" in out
    assert "perplexity per word" in out
    assert f"bits per byte         {score.bits_per_byte:.4f}" in out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_windows_file_scores_as_its_clean_copy(run, lm, encoding):
    [result] = json_rows(run("score", "a.txt", STORY.replace("\n", "\r\n"), "--json", encoding=encoding)[1])
    score = lm.score(STORY)
    assert (result["tokens"], result["logprobs"]) == (score.tokens, score.logprobs)
    assert result["perplexity"] == score.perplexity


def test_words_of_a_table(run, lm):
    options = ("score", "a.csv", TABLE, "--text-column", "Sentence", "--words")
    status, out, err = run(*options)
    assert (status, err) == (0, "Not scored (no text): line 3\n")
    assert out.splitlines()[0] == "row,item,input_bits,position,text,start,end,bits,plain_bits"
    assert [list(row.values())[:5] for row in csv_rows(out)] == [
        ["1", "'=a", "x", "1", "Well,"],
        ["1", "'=a", "x", "2", "'=1+1"],
        ["1", "'=a", "x", "3", "café"],
        ["3", "c", "z", "1", "Go"],
    ]
    words = [word for text in ("Well, =1+1 café", "Go") for word in lm.score(text, EOT).words]
    assert [float(row["bits"]) for row in csv_rows(out)] == pytest.approx([word.bits for word in words])
    exact = json_rows(run(*options, "--json")[1])
    assert [(row["text"], row["bits"]) for row in exact] == [(word.text, word.bits) for word in words]
    assert exact[0]["item"] == "=a"


def test_a_row_for_each_row(run, lm):
    rows = csv_rows(run("score", "a.csv", TABLE, "--text-column", "sentence")[1])
    assert [(row["row"], row["sentence"], row["n_tokens"]) for row in rows[1:]] == [
        ("2", "", ""),
        ("3", "Go", "1"),
    ]
    assert float(rows[2]["perplexity"]) == pytest.approx(lm.score("Go", EOT).perplexity)


def test_lines_keep_their_numbers(run):
    rows = json_rows(run("score", "a.txt", STORY, "--lines", "--json")[1])
    assert [(row["row"], row["n_words"]) for row in rows] == [(1, 5), (3, 5)]


def test_no_break_spaces_are_pointed_out(run):
    assert run("score", "a.txt", "It\xa0is\xa0so")[2].startswith("No-break spaces (2)")


def test_json_has_no_infinity(run):
    assert json.loads(run("score", "a.txt", "涧" * 40, "--json")[1])["word_perplexity"] is None


def test_tokens_in_a_pipe(run, lm):
    rows = csv_rows(run("score", "a.txt", "Hi there\n🦉", "--tokens")[1])
    assert [row["text"] for row in rows] == ["␣there", "\\n", "\\xf0\\x9f", "\\xa6", "\\x89"]
    assert [float(row["logprob"]) for row in rows] == pytest.approx(lm.score("Hi there\n🦉").logprobs)


def test_tokens_at_a_terminal_are_coloured_and_cannot_control_it(run, monkeypatch):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: self is sys.stdout)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    out = run("score", "a.txt", "Hi [red]🦉\n\x1b[2J", "--tokens")[1]
    assert "\x1b[" in out
    assert re.sub(r"\x1b\[[\d;]*m", "", out).startswith("Hi [red]🦉\n\\x1b[2J\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("score", "a.txt", " \n\n"), "nothing to score"),
        (("score", "a.txt", "Hello"), "one token"),
        (("score", "a.csv", TABLE, "--text-column", "sentence", "--stride", 65), "from 1 to 64"),
        (("score", "a.csv", TABLE), "its columns are 'item', 'sentence', 'bits': pass one as --text-column"),
        (("score", "a.csv", TABLE, "--text-column", "body"), "no column 'body'"),
        (("score", "a.csv", TABLE, "--context", "x"), "each on its own"),
        (("score", "a.jsonl", '{"text": "a"}\n{"text": ["b"]}'), "line 2"),
        (("lambada", "a.jsonl", '{"text": "a b"}\n\n{"text": \n'), "line 3: this is not valid JSON"),
        (("lambada", "a.jsonl", '{"text": "a b"}\n{"txt": "a b"}'), "line 2: 'text' is missing"),
        (("lambada", "a.jsonl", '{"text": "word"}'), "line 1: a passage needs a context"),
        (("lambada", "a.jsonl", '{"text": "a b"}', "--limit", 0), "limit must be"),
    ],
)
def test_mistakes_get_one_line(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_lambada_needs_every_token_of_the_last_word(run, lm, oracle):
    encode, decode = lm.tokenizer.encode, lm.tokenizer.decode
    greedy = {f"Passage {n}": oracle_logits(oracle, encode(f"Passage {n}"))[-1].argmax() for n in range(20)}
    words = {context: decode([token]) for context, token in greedy.items()}
    context, word = next(pair for pair in words.items() if re.fullmatch(" [a-z]+", pair[1]))
    last_words = [word, word + "!?!", " unlikely"]
    lines = "".join(json.dumps({"text": context + last}) + "\n" for last in [*last_words, " unread"])
    result = json.loads(run("lambada", "a.jsonl", lines, "--limit", 3, "--json")[1])
    logprob = sum(score.logprob for score in lm.score(last_words, context))
    assert result.pop("last_token_accuracy") == 1 / 3
    assert result == pytest.approx(
        {"passages": 3, "correct": 1, "accuracy": 1 / 3, "perplexity": math.exp(-logprob / 3)}, rel=1e-5
    )
    assert "25.00% (1 of 4 passages)" in run("lambada", "a.jsonl", lines)[1]


def test_lambada_s_last_token_is_an_easier_task(run, lm, oracle):
    encode, decode = lm.tokenizer.encode, lm.tokenizer.decode
    for start in (f"Passage number {n}" for n in range(20)):
        tokens = [*encode(start), int(oracle_logits(oracle, encode(start))[-1].argmax())]
        if decode(tokens[-1:]).isalpha():
            break
    result = json.loads(run("lambada", "a.jsonl", json.dumps({"text": decode(tokens)}), "--json")[1])
    assert (result["accuracy"], result["last_token_accuracy"]) == (0, 1)


def test_a_log_gets_lines_instead_of_a_bar(monkeypatch, capsys):
    clock = iter([0, 0, 10, 40, 50])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with progress.progress_bar("Training", "steps") as report:
        for done in (1000, 1010, 1040, 1050):
            report(done, 1100, "loss 2.3")
    assert capsys.readouterr() == ("", "Training: 1,040/1,100 steps, loss 2.3, 0:01:00 left\n")
