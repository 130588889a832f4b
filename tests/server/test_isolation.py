"""One client must learn nothing of another, and must not hold another up."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

import pytest

import gpt2kit
from gpt2kit.server import Limits, completions, deltas

WORDS = [" password", " copper", " silver", " the", " of", ".", "\n", " is"]


def random_request(random, lm):
    """Its few words come in most prompts, and in most replies, so two requests have much in common."""
    text = " the password is" * random.choice([0, 4, 9]) + "".join(
        random.choices(WORDS, k=random.randint(1, 9))
    )
    if random.random() < 0.15:
        return "/v1/embeddings", {"input": [text, text + " of"]}
    favoured = lm.tokenizer.encode("".join(random.sample(WORDS, random.choice([1, 2, 5]))))
    body = {
        "max_tokens": random.choice([0, 1, 6, 30]),
        "logit_bias": dict.fromkeys(favoured, 30),
        "seed": random.randrange(3),
        "stream": random.random() < 0.7,
        "return_token_ids": True,
    }
    body |= random.choice(
        [
            {"temperature": 0},
            {"n": 3, "stop": "."},
            {"n": 2, "no_repeat_ngram_size": 2},
            {"num_beams": 2},
            {"choices": [" copper", " silver of"]},
            {"n": 2, "bad_words": [" of"], "truncate": True},
        ]
    )
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    if random.random() < 0.5:
        chat = {"messages": [{"role": "user", "content": text}], "logprobs": random.random() < 0.5}
        return "/v1/chat/completions", body | chat
    return "/v1/completions", body | {"prompt": text, "echo": True, "logprobs": random.choice([None, 2])}


def observed(server, request, key=None):
    """All of an answer but its random id and its time."""
    path, body = request
    keyed = body | {"prompt_cache_key": key} if "max_tokens" in body else body
    response = server.http.post(path, json=keyed)
    return response.status_code, re.sub(r'"id":"\w+-\w+"|"created":\d+', "", response.text)


@pytest.mark.parametrize("seed", range(25))
def test_what_a_client_sees_is_the_same_whether_or_not_another_came_first(served, lm, seed):
    random = Random(seed)
    mine, theirs = random_request(random, lm), random_request(random, lm)
    theirs = random.choice([theirs, theirs, mine])
    has_key = random.random() < 0.5
    seen = []
    for others in ("absent", "before", "meanwhile"):
        lm.prefix_cache.clear()
        key = f"{seed} {others}" if has_key else None
        first = observed(served, mine, key)  # with a key, this leaves something that the other could evict
        with ThreadPoolExecutor(3) as pool:
            running = [
                pool.submit(observed, served, theirs, own) for own in (None, "a", "b") if others != "absent"
            ]
            if others == "before":
                assert all(other.result()[0] in (200, 400) for other in running)
            seen.append((first, observed(served, mine, key)))
    assert seen[0] == seen[1] == seen[2]
    assert has_key or seen[0][0] == seen[0][1]


def test_an_event_holds_one_token_though_a_step_gives_several(serve, lm, monkeypatch):
    model, steps = gpt2kit.LanguageModel(lm.checkpoint, lm.engine), []
    server, advance = serve(model), model._decoder.advance
    monkeypatch.setattr(model._decoder, "advance", lambda batch: (steps.append(1), advance(batch)))
    response = server.post(prompt=" copper" * 9, logit_bias={15317: 100}, stream=True, return_token_ids=True)
    events = [json.loads(line[6:]) for line in response.text.split("\n\n")[:-2]]
    assert [event["choices"][0]["token_ids"] for event in events] == [[15317]] * 16
    assert len(steps) < 16


@pytest.mark.parametrize("at_once", [32, 25])
def test_choices_take_turns_in_a_fixed_order(served, lm, monkeypatch, at_once):
    if at_once < 32:
        monkeypatch.setattr(deltas, "_MOST_INTERLEAVED_BYTES", at_once * lm.engine.blocks.bytes_for(3))
    lines = served.post(prompt="a", n=40, max_tokens=2, ignore_eos=True, stream=True).text.split("\n\n")
    order = [json.loads(line[6:])["choices"][0]["index"] for line in lines[:-2]]
    assert order == [*range(at_once)] * 2 + [*range(at_once, 40)] * 2


@pytest.mark.parametrize(
    "fields", [{"prompt": "slow" + " " * 200_000}, {"prompt": "slow", "bad_words": list("abc")}]
)
def test_a_small_request_is_not_prepared_behind_large_ones(serve, lm, monkeypatch, fields):
    server, may_end, request = serve(lm), threading.Event(), lm.request
    monkeypatch.setattr(
        lm, "request", lambda *given: ("slow" in given[0][0] and may_end.wait(60), request(*given))[1]
    )
    with ExitStack() as stack:
        stack.callback(may_end.set)
        for _ in range(40):  # more than any pool has threads
            stack.enter_context(server.send_raw(json.dumps(fields | {"truncate": True}).encode()))
        server.wait_until(lambda health: health["queue"])
        assert server.post(prompt="a").status_code == 200
        assert server.http.get("/health").json()["queue"], "the large ones are still held"


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("generated_token_ids", {"generated_token_ids": [1] * (Limits.max_generated_ids + 1)}),
        ("generated_token_ids", {"generated_token_ids": [1] * 129, "n": 128}),
        ("input", {"prompt": ["a"] * 128, "input": "b" * 10_000}),
        ("choices", {"choices": ["a." * 5]}),
        ("bad_words", {"bad_words": [f"{number:0100}" for number in range(328)]}),
    ],
)
def test_a_field_that_would_make_a_step_long_is_refused(served, monkeypatch, name, fields):
    monkeypatch.setattr(completions, "_MAX_CHOICE_TOKENS", 9)  # the real one is longer than this window
    error = served.post(**{"prompt": "a"} | fields).json()["error"]
    assert error["param"] == name and "over the limit" in error["message"]


def test_a_conversation_is_not_remembered_for_long(served, monkeypatch):
    fields = {
        "messages": [{"role": "user", "content": "word " * 30}],
        "max_tokens": 0,
        "prompt_cache_key": "old",
    }
    served.chat(**fields)
    monkeypatch.setattr(completions, "_HISTORY_SECONDS", -1)
    assert served.chat(**fields).json()["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
