"""The share of the library's speed that clients get, and how long the playground's Inside takes."""

import argparse
import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import gpt2kit
from benchmarks.compare.adapters import TEMPERATURE, TOP_K
from benchmarks.compare.environments import BenchmarkError
from benchmarks.compare.workloads import ROWS, Corpus, find_prose
from benchmarks.serving.servers import (
    LLAMA_FORMS,
    Server,
    llama_server,
    our_server,
    plain_stream,
)
from gpt2kit.generation.completion import Completion
from gpt2kit.generation.options import Options

TARGETS = {"generate": 0.9, "batch": 0.85}  # of the library's speed
_OWN_RUNNERS = ("server", "server, chat")  # held to the targets


def openai_stream(client: Any, body: dict[str, Any]) -> Iterator[str]:
    known = {name: body[name] for name in ("prompt", "max_tokens", "temperature", "seed")}
    extra = {"top_k": body["top_k"], "ignore_eos": True}
    for part in client.completions.create(model="", stream=True, extra_body=extra, **known):
        yield part.choices[0].text


def together(stream: Callable[[Any], Iterator[str]], bodies: list[Any]) -> tuple[list[str], float]:
    """A client for each body, all at once. Gives their texts and their median wait for a first token."""

    def client(body: Any) -> tuple[str, float]:
        pieces = stream(body)
        first, waited = next(pieces), perf_counter() - start
        return first + "".join(pieces), waited

    start = perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        texts, waits = zip(*pool.map(client, bodies), strict=True)
    return list(texts), median(waits)


def in_library(lm: gpt2kit.LanguageModel, bodies: list[Any]) -> list[Completion]:
    settings = {name: bodies[0][name] for name in ("temperature", "top_k", "seed", "ignore_eos")}
    if "prompt" in bodies[0]:
        return lm.generate([body["prompt"] for body in bodies], bodies[0]["max_tokens"], **settings)
    # `lm.chat` takes one conversation, and the server is to be held to the speed of a batch.
    requests = [lm.chat_request(body["messages"], Options(body["max_tokens"], **settings)) for body in bodies]
    scheduler = lm.scheduler()
    for request in requests:
        scheduler.add(request)
    while scheduler:
        scheduler.step()
    return [request.outputs[0].completion() for request in requests]


def llama_stream(server: Server, body: dict[str, Any]) -> Iterator[str]:
    known = {name: value for name, value in body.items() if name != "ignore_eos"}
    return plain_stream(server, known | {"top_p": 1, "min_p": 0, "repeat_penalty": 1})


class Round(NamedTuple):
    rate: float  # tokens a second
    library_rate: float
    first_token_seconds: float


def one_round(lm: gpt2kit.LanguageModel, name: str, stream: Any, bodies: list[Any], turn: int) -> Round:
    """The same requests through a server and through the library, which take turns to go first."""
    runs = [("server", partial(together, stream)), ("library", partial(in_library, lm))]
    results, seconds = {}, {}
    for side, run_side in runs if turn % 2 else reversed(runs):
        start = perf_counter()
        results[side] = run_side(bodies)
        seconds[side] = perf_counter() - start
    texts, waited = results["server"]
    tokens = library_tokens = sum(len(done.tokens) for done in results["library"])
    if name.startswith("llama"):  # it cannot go past an end of text, so its tokens are counted
        tokens = sum(map(len, lm.tokenizer.encode_batch(texts)))
    elif texts != [done.text for done in results["library"]]:
        raise BenchmarkError("the server's text is not the library's")
    return Round(tokens / seconds["server"], library_tokens / seconds["library"], waited)


def speed(options: argparse.Namespace, precision: str) -> bool:
    import openai

    warnings.filterwarnings("ignore", "deprecated$")  # the client says so of its completions method

    lm = gpt2kit.load(options.model, precision)
    corpus = Corpus(lm.tokenizer.backend, find_prose()[1], seed=0)
    is_met = True
    with ExitStack() as stack:
        ours = stack.enter_context(our_server(options.model, precision))
        client = stack.enter_context(openai.OpenAI(base_url=f"http://127.0.0.1:{ours.port}/v1", api_key="-"))
        runners = dict.fromkeys(_OWN_RUNNERS, partial(plain_stream, ours))
        runners["server, openai client"] = partial(openai_stream, client)
        if options.llama:
            peer = stack.enter_context(llama_server(options.model, precision, options.llama, options.flash))
            runners[f"llama-cpp-python {LLAMA_FORMS[precision]}"] = partial(llama_stream, peer)

        for key, target in TARGETS.items():
            row = ROWS[key]
            rounds = defaultdict(list)
            for turn in range(options.rounds + 1):  # the first is a short warm-up
                sampling = {"temperature": TEMPERATURE, "top_k": TOP_K, "seed": turn, "ignore_eos": True}
                sampling["max_tokens"] = row.new_tokens if turn else 8
                for name, stream in runners.items():
                    # Each has prompts of its own, or the prefix cache would answer for the second.
                    texts = [corpus.fresh(row.prompt_tokens) for _ in range(row.prompts)]
                    bodies = [_asking(text, is_chat="chat" in name) | sampling for text in texts]
                    rounds[name].append(one_round(lm, name, stream, bodies, turn))
            print(f"\n{precision}: {row.title} (target {target:.0%} of the library)")
            print(
                f"  {'library':24}{median(each.library_rate for each in rounds['server'][1:]):6,.0f} tokens/s"
            )
            for name, (_, *timed) in rounds.items():
                rate = median(each.rate for each in timed)
                share = median(each.rate / each.library_rate for each in timed)
                first = 1000 * median(each.first_token_seconds for each in timed)
                print(
                    f"  {name:24}{rate:6,.0f} tokens/s  {share:4.0%}  first token {first:,.0f} ms", flush=True
                )
                is_met &= name not in _OWN_RUNNERS or share >= target
    return is_met


def _asking(text: str, is_chat: bool) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}


def inside(options: argparse.Namespace, precision: str) -> bool:
    """Times `/v1/inspect` while another client reads a stream, and the longest gap in that stream."""
    ids = gpt2kit.load(options.model, precision).tokenizer.encode(find_prose()[1][:20_000])
    seconds = {}
    with our_server(options.model, precision) as server, ThreadPoolExecutor(1) as pool:

        def inspect(count: int) -> float:
            start = perf_counter()
            with server.connect() as connection:
                headers = {"Content-Type": "application/json"}
                connection.request("POST", "/v1/inspect", json.dumps({"prompt": ids[:count]}), headers)
                if "attention" not in (answer := json.load(connection.getresponse())):
                    raise BenchmarkError(str(answer))
            return perf_counter() - start

        for name, count in [("first, which imports torch", 100), ("100 tokens", 100), ("1,024 tokens", 1024)]:
            pieces = plain_stream(
                server, {"prompt": "Once", "max_tokens": 4096, "ignore_eos": True, "top_k": 50}
            )
            with closing(pieces):
                next(pieces)
                inspection = pool.submit(inspect, count)
                times = [perf_counter()]
                while not inspection.done() and next(pieces, None) is not None:
                    times.append(perf_counter())
                seconds[name] = inspection.result()
            gap = max((after - before for before, after in pairwise(times)), default=0)
            print(f"{precision} inside, {name}: {seconds[name]:.2f} s; the stream's longest gap {gap:.2f} s")
    return seconds["100 tokens"] <= 1
