from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TOUR = Path(__file__).parents[2] / "examples" / "tour.ipynb"


def shown(notebook):
    """The printed text and the number of pictures."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.text for output in outputs if output.get("name") == "stdout")
    return text, sum("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.weights
def test_the_tour_runs_and_shows_what_its_text_describes(tmp_path):
    committed = nbformat.read(TOUR, as_version=4)
    fresh = NotebookClient(nbformat.read(TOUR, as_version=4), timeout=1800).execute(cwd=tmp_path)
    for text, pictures in (shown(committed), shown(fresh)):
        assert pictures == 4
        assert 'The T in GPT stands for "Truly Great Power".' in text
        assert "Every effort moves you forward.\n\nThe first step is to understand" in text
        assert "changes the outputs: [False, False, True, True]" in text
        assert "TL;DR: The town council voted to close the old river bridge" in text
        assert "definately -> definitely\nfreind -> free\n" in text
