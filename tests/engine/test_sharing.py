"""Shared prefixes, and the scheduler's sharing of the batch. Neither may change a result."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RequestScheduler, tiny_oracle

import gpt2kit
from gpt2kit.backends.protocol import Chunk
from gpt2kit.engine.options import Options
from gpt2kit.engine.scheduler import Engine, Scheduler, Scoring, TokenGroups
from gpt2kit.engine.single_pass import Logits, Scored

WINDOW = 256  # several pages
STEM = np.random.default_rng(0).integers(0, 40, WINDOW).tolist()
# A start of the stem, then perhaps a start of a branch, then tokens of its own.
texts = st.builds(
    lambda stem, branch, own: STEM[:stem] + STEM[200 : 200 + branch] + own,
    st.sampled_from([0, 7, 8, 40, 63, 64, 65, 150]),
    st.sampled_from([0, 9, 30]),
    st.lists(st.integers(0, 2), min_size=1, max_size=5),
)
kinds = st.sampled_from(
    [
        {},
        {"num_return_sequences": 2, "seed": 3},
        {"num_beams": 3},
        {"repetition_penalty": 1.5, "top_k": 4, "seed": 1},
    ]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    tiny_oracle(vocab_size=40, n_positions=WINDOW, bos_token_id=1, eos_token_id=None).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["float32", "int16", "int8"])
def sharing_and_plain(request, folder, load_with_draft):
    plain = gpt2kit.load(folder, request.param, draft=False, prefix_cache=False)
    return load_with_draft(folder, request.param), plain


@pytest.fixture
def fresh(folder):
    return gpt2kit.load(folder, draft=False)


def finish(scheduler):
    while scheduler:
        scheduler.step()


def results(lm, prompts, options, score_prompt=False):
    request = lm.request(prompts, options, score_prompt)
    return list(
        zip(lm.complete(request), (output.prompt_logprobs for output in request.outputs), strict=True)
    )


@settings(max_examples=25)
@given(
    st.lists(texts, min_size=1, max_size=5),
    kinds,
    st.sampled_from([0, 1, 12]),
    st.integers(0, 1),
    st.booleans(),
)
def test_sharing_changes_no_bit_of_a_generation(sharing_and_plain, prompts, kind, new_tokens, top, scores):
    sharing, plain = sharing_and_plain  # the first keeps the earlier examples' prefixes
    options = Options(new_tokens, logprobs=top, **kind)
    expected = [result for prompt in prompts for result in results(plain, [prompt], options, scores)]
    if options.n_sequences > 1 and not scores:
        assert expected[0][0] == plain.generate(prompts[0], new_tokens, logprobs=top, seed=3)
    assert results(sharing, prompts, options, scores) == expected


def score(engine, cases, top=0, groups=None):
    """Each case is a text, and how many of its last tokens to score."""
    groups = groups if groups is None else TokenGroups(groups)
    sequences = [
        Scored(engine, text, Scoring(len(text) - 1 - count, top, groups), len(cases) < 3)
        for text, count in cases
    ]
    return [sequence.scores for sequence in engine.complete(sequences)]


@given(st.lists(st.tuples(texts, st.sampled_from([1, 4, 30, WINDOW])), min_size=1, max_size=9), st.booleans())
def test_sharing_changes_no_bit_of_a_score_or_of_logits(sharing_and_plain, folder, cases, is_small):
    sharing, plain = sharing_and_plain
    engine = Engine(plain.engine.backend) if is_small else sharing.engine
    if is_small:
        engine.blocks = plain.engine.blocks
        engine.prefix_cache.max_bytes = engine.blocks.bytes_for(WINDOW)
    cases = [([*tokens, 9], min(count, len(tokens))) for tokens, count in cases]
    groups = np.eye(2, 40, dtype=np.float32)
    logits = engine.complete([Logits(engine, text[:-1], count) for text, count in cases])
    for (text, count), scores, found in zip(cases, score(engine, cases, 2, groups), logits, strict=True):
        whole = [Chunk(None, text[:-1], count)]
        for field, own in zip(
            scores, plain.engine.backend.logprobs(whole, text[-count:], 2, groups), strict=True
        ):
            np.testing.assert_array_equal(field, own)
        np.testing.assert_array_equal(found.logits, plain.engine.backend.logits(whole))


@pytest.mark.parametrize("engine", ["numba", "torch"])
def test_a_prefix_is_computed_once_within_a_call_and_across_calls(folder, engine, watch):
    lm = gpt2kit.load(folder, device="cpu", engine=engine, draft=False)
    prompts = [[*STEM[:150], n, n] for n in range(16)]
    expected = [gpt2kit.load(folder, prefix_cache=False).generate(prompt, 2) for prompt in prompts[:3]]
    calls = watch(lm.engine)
    assert lm.generate(prompts, 2)[:3] == expected
    assert sum(map(sum, calls)) <= 150 + 16 * 4
    calls.clear()
    request = lm.request([[*STEM[:150], 30]], Options(1))
    list(lm.complete(request))
    assert calls == [[1]] and request.outputs[0].cached_tokens == 150


def test_a_stream_that_was_left_unfinished_has_shared_its_prompt(fresh, watch):
    scheduler = RequestScheduler(fresh)
    scheduler.add(fresh.request([STEM[:150]], Options(50)))
    scheduler.step()
    calls = watch(fresh.engine)
    fresh.generate(STEM[:150], 1)
    assert calls == [[1]]


def test_requests_that_arrive_together_share_only_with_the_same_owner(fresh):
    scheduler = RequestScheduler(fresh)
    requests = [fresh.request([STEM[:150]], Options(1, num_return_sequences=2)) for _ in range(3)]
    for owner, request in zip("aab", requests, strict=True):
        request.owner = owner
        scheduler.add(request)
    assert scheduler.step() == [requests[0].outputs[0], requests[2].outputs[0]]
    finish(scheduler)
    assert [request.outputs[0].cached_tokens for request in requests] == [0, 149, 0]
    assert requests[2].outputs[1].cached_tokens == 149


def test_threads_share_one_prefix_cache(sharing_and_plain):
    sharing, plain = sharing_and_plain
    prompts = [[*STEM[: 60 + n % 9], n % 5] for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompt: sharing.generate(prompt, 8, logprobs=0), prompts))
    assert found == plain.generate(prompts, 8, logprobs=0)


def test_scored_prompts_share_too(fresh, watch):
    calls = watch(fresh.engine)
    results(fresh, [[*STEM[:150], n] for n in range(8)], Options(1, logprobs=1), score_prompt=True)
    assert sum(map(sum, calls)) <= 150 + 8 * 3


@pytest.mark.parametrize("outputs", [6, 156])
def test_options_after_one_context_are_scored_for_little_more_than_one(fresh, watch, outputs):
    calls = watch(fresh.engine)
    score(fresh.engine, [(STEM[:150] + [n] * 6 + [0], outputs) for n in range(16)])
    assert len(calls) == 2 and sum(map(sum, calls)) <= 150 + 16 * 7


def test_the_prefix_cache_forgets_the_least_recently_used(fresh):
    fresh.prefix_cache.max_bytes = 2 * fresh.engine.blocks.bytes_for(100)
    first, second, third = ([n] * 100 for n in range(3))
    for prompt in (first, second, first, third):
        fresh.generate(prompt, 1)
    requests = [fresh.request([prompt], Options(1)) for prompt in (third, first, second)]
    for request in requests:
        list(fresh.complete(request))
    assert [request.outputs[0].cached_tokens for request in requests] == [99, 99, 0]


def test_the_prefix_cache_grows_past_a_window_only_once_a_text_comes_again(fresh):
    prompts = [[n] * 200 for n in range(3)]
    for cached in ([0, 0, 0], [0, 0, 199], [199, 199, 199]):
        requests = [fresh.request([prompt], Options(1)) for prompt in prompts]
        for request in requests:
            list(fresh.complete(request))
        assert [request.outputs[0].cached_tokens for request in requests] == cached


def test_without_the_prefix_cache_nothing_is_kept_between_calls(folder, watch):
    lm = gpt2kit.load(folder, prefix_cache=False)
    lm.generate(STEM[:100], 1)
    calls = watch(lm.engine)
    lm.generate(STEM[:100], 1, num_return_sequences=3)
    assert calls == [[100], [1, 1]]


@pytest.mark.parametrize("limit", ["batch", "memory"])
@pytest.mark.parametrize("kind", [{"num_return_sequences": 6, "seed": 0}, {"num_beams": 2}])
def test_a_small_request_starts_at_once_beside_a_large_one(fresh, monkeypatch, limit, kind):
    prompts = [STEM[n : n + 20] for n in range(6)]
    expected = results(fresh, prompts, Options(40, **kind))
    if limit == "batch":
        monkeypatch.setattr(fresh.engine.backend, "max_batch", 8)
    else:
        monkeypatch.setattr(
            fresh.engine.blocks, "available_bytes", lambda: 2 * 8 * fresh.engine.blocks.bytes_for(59)
        )
    scheduler = RequestScheduler(fresh, prefill_tokens=16)
    scheduler.add(large := fresh.request(prompts, Options(40, **kind)))
    for _ in range(8):
        scheduler.step()
        scheduler.add(small := fresh.request([[7] * 12], Options(1)))
        assert small.outputs[0] in scheduler.step()
    finish(scheduler)
    assert [(output.completion(), []) for output in large.outputs] == expected


@pytest.mark.parametrize("kind", ["long prompts", "beams", "single passes"])
def test_a_small_request_does_not_wait_for_many_large_ones(fresh, monkeypatch, watch, kind):
    monkeypatch.setattr(fresh.engine.backend, "max_batch", 16)
    scheduler, passes = Scheduler(fresh.engine, prefill_tokens=16), watch(fresh.engine)
    large = []
    for number in range(20):
        prompt = [number, *STEM[:200]]
        if kind == "single passes":
            large.append(Logits(fresh.engine, prompt))
        elif kind == "beams":
            large += fresh.sequences(fresh.request([[number]], Options(20, num_beams=16)))
        else:
            large += fresh.sequences(fresh.request([prompt], Options(20)))
        scheduler.add(number, large[-1:])
    for _ in range(12):
        scheduler.step()
    scheduler.add("small", fresh.sequences(fresh.request([[7] * 5], Options(4))))
    passes.clear()
    for _ in range(4):
        scheduler.step()
    assert "small" not in scheduler.requests
    assert sum(map(sum, passes)) < 100
    finish(scheduler)
    assert all(sequence.is_finished for sequence in large)


def test_two_large_requests_share_the_batch_evenly(fresh, monkeypatch):
    monkeypatch.setattr(fresh.engine.backend, "max_batch", 8)
    scheduler = RequestScheduler(fresh)
    first, second = (fresh.request([[n]], Options(99, num_return_sequences=20)) for n in (1, 2))
    scheduler.add(first)
    assert len(scheduler.step()) == 8
    scheduler.add(second)
    assert sorted(output in first.outputs for output in scheduler.step()) == [False] * 4 + [True] * 4


def test_interleaved_sequences_keep_pace_within_their_share_of_a_full_batch(fresh, monkeypatch):
    monkeypatch.setattr(fresh.engine.backend, "max_batch", 8)
    scheduler = Scheduler(fresh.engine)
    requests = [fresh.request([[n]], Options(30, num_return_sequences=9, seed=n)) for n in range(4)]
    for request, interleaved in zip(requests, (1, 6, 6, 6), strict=True):
        scheduler.add(request, fresh.sequences(request), interleaved)
    assert [len(scheduler.step()) for _ in range(12)] == [8] * 12
    lengths = [[len(output.tokens) for output in request.outputs] for request in requests]
    assert lengths == [[12] * 2 + [0] * 7, *[[4] * 6 + [0] * 3] * 3]
    finish(scheduler)
    for request in requests:
        assert [output.completion() for output in request.outputs] == list(
            fresh.complete(request.restarted())
        )


def test_a_paused_request_makes_way_and_goes_on_unchanged(fresh, monkeypatch):
    monkeypatch.setattr(fresh.engine.backend, "max_batch", 4)
    scheduler = RequestScheduler(fresh)
    paused, other = (fresh.request([[n]], Options(20, num_return_sequences=4)) for n in (1, 2))
    scheduler.add(paused)
    scheduler.step()
    scheduler.pause(paused)
    assert not scheduler
    scheduler.add(other)
    assert scheduler.step() == other.outputs
    scheduler.pause(paused, False)
    finish(scheduler)
    assert [output.completion() for output in paused.outputs] == list(fresh.complete(paused.restarted()))


def test_a_request_that_bans_every_token_fails_alone(fresh):
    scheduler = RequestScheduler(fresh)
    scheduler.add(doomed := fresh.request([list(range(40))], Options(5, no_repeat_ngram_size=1)))
    scheduler.add(sound := fresh.request([[1]], Options(5)))
    finish(scheduler)
    assert isinstance(doomed.outputs[0].error, ValueError)
    assert sound.outputs[0].completion() == fresh.generate([1], 5)
