import json
import weakref

import pytest
import torch
from checkpoints.foreign import book_model
from support import tiny_oracle

from gpt2kit import loading


@pytest.fixture
def book_file(tmp_path):
    torch.save(book_model(vocab_size=50257, n_heads=2).state_dict(), tmp_path / "book.pth")
    return tmp_path / "book.pth"


def test_each_model_gives_its_own_text_with_the_last_one_gone(cli, tiny_folder, book_file, monkeypatch):
    engines, load = [], loading.load

    def watched_load(*arguments, **options):
        assert not any(engine() for engine in engines)
        lm = load(*arguments, **options)
        engines.append(weakref.ref(lm.engine))
        return lm

    monkeypatch.setattr(loading, "load", watched_load)
    _, output, _ = cli(
        "compare", "Fine.", "-m", tiny_folder, "-m", book_file, "--n-heads", 2, "-n", 5, "--json"
    )
    records = [json.loads(line) for line in output.splitlines()]
    assert len(records) == len(engines) == 2
    for record, oracle in zip(records, (tiny_oracle(), book_model(vocab_size=50257, n_heads=2)), strict=True):
        output = oracle(torch.tensor([[34389, 13, *record["tokens"][:-1]]]))
        assert getattr(output, "logits", output)[0, 1:].argmax(-1).tolist() == record["tokens"]
        assert record["n_parameters"] == sum(parameter.numel() for parameter in oracle.parameters())


def test_the_table_shows_text_as_text(cli, tiny_folder):
    status, output, _ = cli("compare", "[/bold] :cat: \x1b[2J", "-m", tiny_folder, "-m", tiny_folder, "-n", 2)
    assert status == 0 and output.startswith("[/bold] :cat: \\x1b[2J\n")
    assert [line.count("tokens/s") for line in output.splitlines() if "tokens/s" in line] == [2]


def test_a_mistake_in_the_last_model_stops_it_before_the_first(cli, tiny_folder):
    status, output, error = cli("compare", "Hi", "-m", tiny_folder, "-m", "335M", "--json")
    assert (status, output) == (1, "") and "unknown model '335M'" in error
