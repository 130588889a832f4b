import csv
import io
import json

import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2ForSequenceClassification, pipeline

TEXT = "The soup was warm."
THREE = {0: "food", 1: "weather", 2: "travel"}


@pytest.fixture
def make(tiny_folder, tmp_path, cli):
    """Saves a classifier. Gives a function that runs the command on it, and transformers' scores for TEXT."""

    def make(**head):
        torch.manual_seed(0)
        config = GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=32, initializer_range=0.5, **head)
        model = GPT2ForSequenceClassification(config).eval()
        model.save_pretrained(tmp_path / "model")
        tokenizer = AutoTokenizer.from_pretrained(tiny_folder)
        scores = pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")(TEXT, top_k=None)
        return (
            lambda *arguments: cli("classify", *arguments, "-m", tmp_path / "model", "--device", "cpu"),
            {score["label"]: score["score"] for score in scores},
        )

    return make


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.csv").write_text(f"text,predicted\n{TEXT},old\n,none\n")
    return tmp_path / "a.csv"


def csv_rows(result):
    return list(csv.DictReader(io.StringIO(result[1])))


@pytest.mark.parametrize(("problem_type", "column"), [(None, "p(LABEL_0)"), ("regression", "value(LABEL_0)")])
def test_one_output_is_a_number(make, file, problem_type, column):
    run, scores = make(num_labels=1, problem_type=problem_type)
    assert float(run(TEXT)[1]) == pytest.approx(scores["LABEL_0"], abs=1e-4)
    row, empty = csv_rows(run("--file", file))
    assert float(row["predicted"]) == float(row[column]) == pytest.approx(scores["LABEL_0"], abs=1e-4)
    assert (row["input_predicted"], empty["predicted"]) == ("old", "")


def test_a_multi_label_model_names_every_likely_label(make, file):
    run, scores = make(id2label=THREE, problem_type="multi_label_classification")
    likely = [label for label in THREE.values() if scores[label] > 0.5]
    assert len(likely) == 2
    assert run(TEXT)[1].splitlines()[0] == csv_rows(run("--file", file))[0]["predicted"] == "; ".join(likely)
    result, empty = map(json.loads, run("--file", file, "--json")[1].splitlines())
    assert (result["labels"], result["probabilities"]) == (likely, pytest.approx(scores, abs=1e-4))
    assert empty.keys() == result.keys()


def test_a_first_row_is_never_lost(make, tmp_path):
    run, _ = make(id2label=THREE)
    path = tmp_path / "a.csv"
    path.write_bytes("call me back\nWin £5 now!\nSee you at 8.\n".encode("cp1252"))
    assert "line 2: this is not UTF-8" in run("--file", path)[2]
    assert "--no-header" in run("--file", path, "--encoding", "cp1252")[2]
    rows = csv_rows(run("--file", path, "--encoding", "cp1252", "--no-header"))
    assert [row["1"] for row in rows] == ["call me back", "Win £5 now!", "See you at 8."]
