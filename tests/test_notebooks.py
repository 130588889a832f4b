import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.weights


def shown(notebook):
    """The printed text and the number of pictures."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.text for output in outputs if output.get("name") == "stdout")
    return text, sum("image/png" in output.get("data", ()) for output in outputs)


def committed_and_fresh(name, folder):
    committed = nbformat.read(EXAMPLES / name, as_version=4)
    fresh = NotebookClient(nbformat.read(EXAMPLES / name, as_version=4), timeout=1800).execute(cwd=folder)
    return shown(committed), shown(fresh)


def test_the_circuits_notebook_finds_the_published_heads(tmp_path):
    for text, pictures in committed_and_fresh("circuits.ipynb", tmp_path):
        printed = dict(re.findall(r"(?m)^([\w ]+): +(.*)$", text))
        assert pictures == 5
        assert set(printed["Induction heads"].split(", ")) == {"5.1", "5.5", "6.9", "7.2", "7.10"}
        assert printed["Name movers"] == "9.9, 9.6, 10.0"
        assert printed["Negative name movers"] == "10.7, 11.10"
        ablated = float(printed["without five induction heads"])
        assert ablated > 3 * float(printed["without five of their neighbours"])
        assert "The last token decides from layer 8" in text
        assert " sea" in printed["steered"] and " sea" not in printed["plain"]


def test_the_tour_runs_and_shows_what_its_text_describes(tmp_path):
    for text, pictures in committed_and_fresh("tour.ipynb", tmp_path):
        assert pictures == 4
        assert 'The T in GPT stands for "Truly Great Power".' in text
        assert "Every effort moves you forward.\n\nThe first step is to understand" in text
        assert "changes the outputs: [False, False, True, True]" in text
        assert "TL;DR: The town council voted to close the old river bridge" in text
        assert "definately -> definitely\nfreind -> free\n" in text
