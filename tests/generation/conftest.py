import weakref

import numpy as np
import pytest
from support import tiny_oracle

import gpt2kit
from gpt2kit.engines.cpu import engine as cpu_engine
from gpt2kit.engines.protocol import Logits


@pytest.fixture(scope="session")
def lm(tiny_folder):
    return gpt2kit.load(tiny_folder)


@pytest.fixture(scope="session")
def small_oracle():
    """Forty tokens, two of which end the text, so that repeats, ends and dead ends all come often."""
    return tiny_oracle(vocab_size=40, bos_token_id=1, eos_token_id=[3, 5], pad_token_id=39)


@pytest.fixture(scope="session")
def small_folder(small_oracle, tmp_path_factory):
    """It has no tokenizer."""
    folder = tmp_path_factory.mktemp("small")
    small_oracle.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def load_with_draft():
    """Loads a tiny model with a draft model, which only large ones get."""

    def load(folder, precision="float32"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cpu_engine, "SMALLEST_DRAFTED", 0)
            lm = gpt2kit.load(folder, precision)
        assert (lm.engine.draft() is None) == (precision == "int8")
        return lm

    return load


@pytest.fixture(scope="session")
def small(small_folder, load_with_draft):
    return load_with_draft(small_folder)


@pytest.fixture
def watch(monkeypatch):
    """`watch(engine)` gives a list that gains, for each call of the engine, the length of each run."""

    def start(engine):
        calls = []
        for name in ("logits", "score"):

            def watched(runs, *rest, method=getattr(engine, name)):  # noqa: B008
                calls.append([len(run.tokens) for run in runs])
                return method(runs, *rest)

            monkeypatch.setattr(engine, name, watched)
        return calls

    return start


@pytest.fixture
def force(monkeypatch):
    """`force(lm, tokens)` makes the model write these tokens after any prompt."""

    def start(lm, tokens):
        logits, starts = lm.engine.logits, weakref.WeakKeyDictionary()

        def forced(runs, vocabulary=None):
            logits(runs, vocabulary)
            (run,) = runs
            end = run.cache.length
            first = starts.setdefault(run.cache, end)
            rows = np.zeros((run.outputs, vocabulary), np.float32)
            rows[0, tokens[end - first]] = 100
            return [Logits(row) for row in rows]

        monkeypatch.setattr(lm.engine, "free_rows", 1)  # no drafts, so each pass predicts one token
        monkeypatch.setattr(lm.engine, "logits", forced)

    return start
