"""Requests that share the batch. Some tests watch the engine's calls, and hold or fail them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from random import Random

import openai
import pytest
import torch
from support import save_tiny_model, tiny_oracle

import gpt2kit
from gpt2kit.engine.scheduler import Scheduler
from gpt2kit.server import Limits

ENDLESS = {"prompt": "a", "max_tokens": 10**9, "ignore_eos": True}
ROOMY = Limits(max_tokens=10**9)


def test_each_answer_equals_the_same_request_alone(served, lm):
    def check(seed):
        random = Random(seed)
        prompt = [random.randrange(50000) for _ in range(random.randint(1, 64))]
        options = {"seed": seed, "temperature": random.choice([0, 0.8]), "top_p": random.choice([0.5, 1])}
        count = random.randint(0, 40)
        assert (
            served.choice(prompt=prompt, max_tokens=count, **options)["text"]
            == lm.generate(prompt, count, **options).text
        )

    with ThreadPoolExecutor(24) as pool:
        assert len(list(pool.map(check, range(48)))) == 48


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_joins_a_running_one_and_a_dropped_one_leaves(serve, watched, lm, stream):
    model, widths = watched(lm), []
    server = serve(model, limits=ROOMY)
    is_running = threading.Event()
    model.engine.before = lambda runs: (widths.append(len(runs)), is_running.set())
    with server.send_raw(json.dumps(ENDLESS | {"stream": stream, "n": 2}).encode()):
        assert is_running.wait(60)
        assert server.choice(prompt="b", seed=1)["text"] == lm.generate("b", 16, seed=1).text
        assert widths.count(3) == 16
    server.wait_for_queue(0)
    server.choice(prompt="b", max_tokens=3, ignore_eos=True)
    assert widths[-3:] == [1, 1, 1]


def test_a_long_prompt_is_read_in_parts_between_the_others_tokens(serve, watched, tmp_path):
    lm = gpt2kit.load(save_tiny_model(tmp_path, n_positions=1024), engine="numba", threads=1)
    model, calls, long = watched(lm), [], list(range(1000))
    server = serve(model, limits=ROOMY)
    stream = []  # its KV cache
    model.engine.before = lambda runs: stream.append(runs[0].cache)
    with server.send_raw(json.dumps(ENDLESS | {"stream": True}).encode()) as connection:
        connection.recv(1)
        server.wait_until(lambda health: stream)
        model.engine.before = lambda runs: calls.append(
            [0 if run.cache is stream[0] else len(run.tokens) for run in runs]
        )
        assert server.choice(prompt=long, max_tokens=4, temperature=0)["text"] == lm.generate(long, 4).text
    waited = longest_wait = 0
    for call in calls:  # a zero is a token for the stream
        longest_wait = max(longest_wait, waited := waited + sum(call))
        waited *= 0 not in call
    assert sum(map(sum, calls)) == 1003
    assert longest_wait <= 129


def test_a_full_queue_answers_429_until_a_place_is_free(serve, lm):
    server = serve(lm, name="tiny", limits=Limits(max_tokens=10**9, max_queue=3))
    with server.send_raw(json.dumps(ENDLESS | {"n": 2}).encode()):
        server.wait_for_queue(2)
        with pytest.raises(openai.RateLimitError) as caught:
            server.client().completions.create(model="tiny", prompt="a", n=2)
        assert caught.value.response.headers["retry-after"] == "1"
        assert server.post(prompt="a").status_code == 200
        assert server.post(prompt="a", n=4).status_code == 400  # it could never fit
    server.wait_for_queue(0)
    assert server.post(prompt="a", n=3).status_code == 200


def test_a_small_request_does_not_wait_for_large_ones(serve, watched, lm):
    model, steps = watched(lm), []
    server = serve(model, limits=ROOMY)
    large = json.dumps(ENDLESS | {"n": 128, "stream": True}).encode()
    with server.send_raw(large) as first, server.send_raw(large) as second:
        assert first.recv(1) and second.recv(1)
        model.engine.before = lambda runs: steps.append(any(list(run.tokens[-1:]) == [777] for run in runs))
        text = server.choice(prompt=[777], max_tokens=1, seed=1)["text"]
        assert steps.index(True) < 50
    assert text == lm.generate([777], 1, seed=1).text


def test_a_fault_outside_a_step_fails_the_running_requests_and_no_later_one(serve, lm, monkeypatch, caplog):
    server = serve(lm, limits=ROOMY)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.post, **ENDLESS)
        server.wait_for_queue(1)
        with monkeypatch.context() as patch:
            patch.setattr(Scheduler, "add", lambda *_: 1 / 0)
            assert server.post(prompt="a").status_code == 500
            assert running.result(60).status_code == 500
    assert "ZeroDivisionError" in caplog.text
    assert server.choice(prompt="a", seed=1)["text"] == lm.generate("a", 16, seed=1).text
    server.wait_for_queue(0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_server_that_cannot_recover_says_so(serve, lm, monkeypatch):
    server = serve(lm)
    for name in ("add", "__init__"):
        monkeypatch.setattr(Scheduler, name, lambda *_, **__: 1 / 0)
    assert server.post(prompt="a").status_code == 500
    server.wait_until(lambda health: health["status"] == "unhealthy")
    assert server.http.get("/health").status_code == server.post(prompt="a").status_code == 503


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """A model whose logits are NaN from position 50 on."""
    folder, oracle = save_tiny_model(tmp_path_factory.mktemp("damaged")), tiny_oracle()
    with torch.no_grad():
        oracle.transformer.wpe.weight[50] = 3e38  # finite, so the model loads; its sum is not
    oracle.save_pretrained(folder)
    return gpt2kit.load(folder, engine="numba", threads=1)


@pytest.mark.parametrize("seed", [None, 4])
def test_a_failed_request_leaves_the_others_running(serve, watched, damaged, lm, caplog, seed):
    model, widths, half_way, go_on = watched(damaged), [], threading.Event(), threading.Event()
    server = serve(model, name="tiny")

    def hold_the_tenth_step(runs):
        widths.append(len(runs))
        if len(widths) == 10:
            half_way.set()
            go_on.wait(60)

    def stream():
        fields = {"prompt": [64], "max_tokens": 45, "seed": seed, "logprobs": 0}
        parts = server.client().completions.create(
            model="tiny", stream=True, extra_body={"return_token_ids": True}, **fields
        )
        return [part.choices[0] for part in parts]

    model.engine.before = hold_the_tenth_step
    with ThreadPoolExecutor(2) as pool:
        innocent = pool.submit(stream)
        assert half_way.wait(60)
        guilty = pool.submit(server.post, prompt=" secret" * 48)
        server.wait_for_queue(2)
        go_on.set()
        assert (guilty.result().status_code, guilty.result().json()["error"]["type"]) == (500, "server_error")
        parts = innocent.result()
    assert 2 in widths, "they must have shared a step"

    # Each token was drawn after the very tokens that the client got before it.
    tokens = [token for part in parts for token in part.token_ids]
    expected = torch.from_numpy(lm.logits([64, *tokens[:-1]])).log_softmax(-1)[range(45), tokens]
    logprobs = [logprob for part in parts for logprob in part.logprobs.token_logprobs]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert "NaN" in caplog.text and "secret" not in caplog.text
    assert server.post(prompt="a").status_code == 200


def test_after_a_step_that_raises_only_the_request_that_raises_alone_fails(serve, watched, lm, caplog):
    model, is_running, go_on, failed = watched(lm), threading.Event(), threading.Event(), []
    server = serve(model, limits=ROOMY)

    def fail_at_777(chunks):
        is_running.set()
        go_on.wait(60)
        if any(list(chunk.tokens) == [777] for chunk in chunks):
            failed.append(len(chunks))
            raise MemoryError

    model.engine.before = fail_at_777
    with ThreadPoolExecutor(2) as pool:
        innocent = pool.submit(server.post, prompt="a", max_tokens=300, seed=1, stream=True)
        assert is_running.wait(60)
        guilty = pool.submit(server.post, prompt=[777])
        server.wait_for_queue(2)
        go_on.set()
        assert guilty.result().status_code == 500
        events = [json.loads(line[6:]) for line in innocent.result().text.split("\n\n")[:-2]]
    assert failed == [2, 1]
    assert "".join(event["choices"][0]["text"] for event in events) == lm.generate("a", 300, seed=1).text


def test_a_failure_in_mid_stream_reaches_the_client_as_an_error(serve, damaged):
    server = serve(damaged, name="tiny")
    parts = server.client().completions.create(model="tiny", prompt="a", max_tokens=60, seed=1, stream=True)
    assert next(parts).choices[0].text
    with pytest.raises(openai.APIError, match="could not finish"):
        list(parts)
    server.wait_for_queue(0)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "a", "n": 32},
        {"prompt": "a", "n": 128},
        {"prompt": [[number] * 9 for number in range(32)], "n": 2},  # each odd choice waits for its prefix
    ],
)
def test_streams_go_on_though_their_choices_do_not_all_fit_the_batch(serve, lm, fields):
    """No choice ever ends, so a stream that waited for a free place would never get its second round."""
    server = serve(lm, limits=ROOMY)
    body = ENDLESS | fields | {"stream": True, "seed": 1, "return_token_ids": True}
    prompts = fields["prompt"] if fields["n"] == 2 else ["a"]
    alone = lm.generate(prompts, 3, num_return_sequences=fields["n"], seed=1, ignore_eos=True)
    tokens = [done.tokens for samples in alone for done in samples]
    expected = [(choice, [tokens[choice][step]]) for step in range(3) for choice in range(32)]
    # Others, which are never paused, hold three quarters of the batch.
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(server.send_raw(json.dumps(ENDLESS | {"n": 32}).encode()))
        server.wait_for_queue(96)
        for _ in range(2):
            response = stack.enter_context(server.http.stream("POST", "/v1/completions", json=body))
            lines = stack.enter_context(closing(response.iter_lines()))
            choices = [json.loads(line[6:])["choices"][0] for line in islice(filter(None, lines), 96)]
            assert [(choice["index"], choice["token_ids"]) for choice in choices] == expected
