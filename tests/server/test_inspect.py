import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import tiny_oracle

import gpt2kit.inspection

IDS = [6109, 3626, 6100, 345]


def test_attention_and_the_lens_are_those_of_transformers(served):
    answer = served.http.post("/v1/inspect", json={"prompt": "Every effort moves you"}).json()
    oracle = tiny_oracle(attn_implementation="eager")
    with torch.no_grad():
        found = oracle(torch.tensor([IDS]), output_attentions=True, output_hidden_states=True)
        states = [*map(oracle.transformer.ln_f, found.hidden_states[:-1]), found.hidden_states[-1]]
        best = oracle.lm_head(torch.cat(states)[:, -2:]).softmax(-1).max(-1)
    assert answer["token_ids"] == IDS
    np.testing.assert_allclose(answer["attention"], torch.cat(found.attentions)[:, :, -1], atol=1e-4)
    assert [[guess["id"] for guess in layer] for layer in answer["lens"]] == best.indices.tolist()
    shares = [[guess["probability"] for guess in layer] for layer in answer["lens"]]
    np.testing.assert_allclose(shares, best.values, atol=1e-4)


@pytest.mark.parametrize("prompt", [[1] * 65, [50257], [], [[1]]])
def test_what_cannot_be_inspected_is_refused(served, prompt):
    assert served.http.post("/v1/inspect", json={"prompt": prompt}).status_code == 400


def test_other_clients_are_served_meanwhile(served, monkeypatch):
    inspect_last, has_begun, may_end = gpt2kit.inspection.inspect_last, threading.Event(), threading.Event()

    def held(*arguments):
        has_begun.set()
        may_end.wait(60)
        return inspect_last(*arguments)

    monkeypatch.setattr(gpt2kit.inspection, "inspect_last", held)
    with ThreadPoolExecutor(1) as pool:
        inspection = pool.submit(served.http.post, "/v1/inspect", json={"prompt": [64]})
        assert has_begun.wait(60)
        assert served.post(prompt="a").status_code == 200 and not inspection.done()
        may_end.set()
        assert len(inspection.result().json()["lens"][0]) == 1
