"""The server against the library and llama-cpp-python's server, and under a rough load. All on loopback.

python -m benchmarks.serving speed [--llama PYTHON]
python -m benchmarks.serving load
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from random import Random
from statistics import median
from time import perf_counter, sleep
from typing import Any, NamedTuple

import psutil

import gpt2kit
from benchmarks.compare.adapters import TEMPERATURE, TOP_K
from benchmarks.compare.environments import BenchmarkError, run, say
from benchmarks.compare.workloads import ROWS, Corpus, find_prose
from gpt2kit.system.cores import usable_cores

TARGETS = {"generate": 0.9, "batch": 0.85}  # of the library's speed
LLAMA_FORMS = {"float32": "F16", "int8": "Q8_0"}  # its fastest exact form, and its fastest usable one
CLIENTS, MOST_GROWTH = 64, 0.03
BAD_BODIES = {
    b'{"prompt": ': 400,
    b'{"prompt": "\\ud800"}': 400,
    b'{"prompt": [999999]}': 400,
    b'{"prompt": "a", "n": 1000}': 400,
    b'{"prompt": "a", "best_of": 3}': 400,
    b'{"prompt": "a", "model": "another"}': 404,
    b'{"prompt": "%s"}' % (b"word " * 5000): 400,
    b'{"prompt": "%s"}' % (b" " * 2**20): 413,
}


class Server(NamedTuple):
    port: int
    process: psutil.Process

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=600))

    def get(self, path: str) -> Any:
        with self.connect() as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())


@contextmanager
def started(*command: Any) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT)
        try:
            while process.poll() is None:
                try:
                    (server := Server(port, process)).get("/v1/models")
                    break
                except ConnectionError:
                    sleep(0.1)
            else:
                log.seek(0)
                raise BenchmarkError(f"`{' '.join(words)}` failed:\n{log.read().decode()[-2000:]}")
            yield server
        finally:
            process.kill()
            process.wait()


def our_server(model: str, precision: str) -> Any:
    return started(sys.executable, "-m", "gpt2kit", "serve", "-m", model, "--precision", precision)


@contextmanager
def llama_server(model: str, precision: str, python: str, flash: bool) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        whole, file, threads = f"{folder}/F32.gguf", f"{folder}/model.gguf", usable_cores()
        run(sys.executable, "-m", "gpt2kit", "convert", model, whole, "--to", "gguf")
        run(python, "-m", "benchmarks.compare.adapters.llama", whole, file, LLAMA_FORMS[precision])
        settings = {"model": file, "n_ctx": 1024, "n_threads": threads, "n_threads_batch": threads}
        # By default it keeps every logit, and a new request cuts the running stream short.
        settings |= {"flash_attn": flash, "logits_all": False, "interrupt_requests": False, "verbose": False}
        options = (f"--{name}={value}" for name, value in settings.items())
        with started(python, "-m", "llama_cpp.server", *options) as server:
            yield server


def send(connection: HTTPConnection, body: bytes | dict[str, Any]) -> None:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", "/v1/completions", data, {"Content-Type": "application/json"})


def choices_in(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    if response.status != 200:
        raise BenchmarkError(f"status {response.status}: {response.read().decode()}")
    if "json" in response.headers["content-type"]:
        yield from json.load(response)["choices"]
    for line in response:
        if line.startswith(b"data: {"):
            yield from json.loads(line[6:])["choices"]


def plain_stream(server: Server, extra: dict[str, Any], body: dict[str, Any]) -> Iterator[str]:
    with server.connect() as connection:
        send(connection, body | extra | {"stream": True})
        yield from (choice["text"] for choice in choices_in(connection.getresponse()))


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


def in_library(lm: gpt2kit.LanguageModel, bodies: list[Any]) -> tuple[list[str], float]:
    options = {name: bodies[0][name] for name in ("temperature", "top_k", "seed")} | {"ignore_eos": True}
    done = lm.generate([body["prompt"] for body in bodies], bodies[0]["max_tokens"], **options)
    return [completion.text for completion in done], float("nan")


def speed(options: argparse.Namespace, precision: str) -> bool:
    import openai

    warnings.filterwarnings("ignore", "deprecated$")  # the client says so of its completions method

    lm, is_met = gpt2kit.load(options.model, precision), True
    corpus = Corpus(lm.tokenizer.backend, find_prose()[1], seed=0)
    with ExitStack() as stack:
        ours = stack.enter_context(our_server(options.model, precision))
        client = stack.enter_context(openai.OpenAI(base_url=f"http://127.0.0.1:{ours.port}/v1", api_key="-"))
        runners = {
            "library": partial(in_library, lm),
            "server": partial(together, partial(plain_stream, ours, {"ignore_eos": True})),
            "server, openai client": partial(together, partial(openai_stream, client)),
        }
        if options.llama:
            peer = stack.enter_context(llama_server(options.model, precision, options.llama, options.flash))
            neutral = {"top_p": 1, "min_p": 0, "repeat_penalty": 1}
            name = f"llama-cpp-python {LLAMA_FORMS[precision]}"
            runners[name] = partial(together, partial(plain_stream, peer, neutral))

        for key, target in TARGETS.items():
            row, rates, waits = ROWS[key], defaultdict(list), defaultdict(list)
            for turn in range(options.rounds + 1):  # the first is a short warm-up
                count = row.new_tokens if turn else 8
                sampling = {"max_tokens": count, "temperature": TEMPERATURE, "top_k": TOP_K, "seed": turn}
                bodies = [{"prompt": corpus.fresh(row.prompt_tokens), **sampling} for _ in range(row.prompts)]
                answers = {}
                for name in Random(turn).sample(list(runners), len(runners)):
                    start = perf_counter()
                    answers[name], waited = runners[name](bodies)
                    seconds, tokens = perf_counter() - start, count * row.prompts
                    if name.startswith(
                        "llama"
                    ):  # it cannot go past an end of text, so its tokens are counted
                        tokens = sum(map(len, lm.tokenizer.encode_batch(answers.pop(name))))
                    rates[name].append(tokens / seconds)
                    waits[name].append(waited)
                if any(texts != answers["library"] for texts in answers.values()):
                    raise BenchmarkError("the server's text is not the library's")
            print(f"\n{precision}: {row.title} (target {target:.0%} of the library)")
            for name in runners:
                share = median(a / b for a, b in zip(rates[name][1:], rates["library"][1:], strict=True))
                first = "" if name == "library" else f"  first token {1000 * median(waits[name][1:]):,.0f} ms"
                print(f"  {name:24}{median(rates[name][1:]):6,.0f} tokens/s  {share:4.0%}{first}", flush=True)
                is_met &= name != "server" or share >= target
    return is_met


def load_cases(lm: gpt2kit.LanguageModel, count: int) -> list[tuple[dict[str, Any], str]]:
    """Requests of mixed lengths and settings, each with the text that the library gives it alone."""
    random, prose, window = (
        Random(0),
        lm.tokenizer.encode(find_prose()[1][:200_000]),
        lm.config.context_length,
    )
    lengths = [
        window,
        window // 2,
        window // 4,
        *(random.randint(1, min(window, 48)) for _ in range(count - 3)),
    ]
    cases = []
    for seed, length in enumerate(lengths):
        prompt, new_tokens = prose[seed * 500 :][:length], random.choice([0, 1, 8, 16, 32, 64])
        settings: list[dict[str, Any]] = [{"top_k": 50}, {"top_p": 0.9}, {"stop": "."}, {"logprobs": 2}]
        sampling = {"seed": seed, "temperature": random.choice([0, 0.8]), **random.choice(settings)}
        text = lm.generate(prompt, new_tokens, **sampling).text
        cases.append(({"prompt": prompt, "max_tokens": new_tokens, **sampling}, text))
    return cases


def rough_client(
    server: Server, cases: list[tuple[dict[str, Any], str]], requests: int, seed: int
) -> Counter:
    random, outcomes = Random(seed), Counter[str]()
    for _ in range(requests):
        kind = random.choices(["answered", "refused", "dropped"], [70, 15, 15])[0]
        body, expected = random.choice(cases)
        body = body | {"stream": random.random() < 0.5}
        with server.connect() as connection:
            if kind == "dropped":
                send(connection, body | {"max_tokens": 4096, "ignore_eos": True, "stop": None})
                if body["stream"]:
                    next(choices_in(connection.getresponse()))
                sleep(random.random() / 10)
                outcomes[kind] += 1
                continue
            bad, status = random.choice(list(BAD_BODIES.items()))
            send(connection, bad if kind == "refused" else body)
            response = connection.getresponse()
            if response.status != (status if kind == "refused" else 200):
                kind = f"FAULT: status {response.status}"
            elif (
                kind == "answered" and "".join(choice["text"] for choice in choices_in(response)) != expected
            ):
                kind = "FAULT: wrong answer"
            outcomes[kind] += 1
    return outcomes


def load(options: argparse.Namespace, precision: str) -> bool:
    cases, outcomes, memory = load_cases(gpt2kit.load(options.model, precision), 48), Counter[str](), []
    with our_server(options.model, precision) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for wave in range(options.rounds):
            start, seeds = perf_counter(), range(wave * CLIENTS, (wave + 1) * CLIENTS)
            clients = [pool.submit(rough_client, server, cases, options.requests, seed) for seed in seeds]
            peak = 0
            while wait(clients, timeout=0.1).not_done:
                peak = max(peak, server.process.memory_info().rss)
            outcomes += sum((client.result() for client in clients), Counter())
            sleep(0.5)  # for the last dropped requests to leave
            if left := server.get("/health")["queue"]:
                outcomes["FAULT: left in the queue"] += left
            memory.append(server.process.memory_info().rss)
            sizes = f"peak {peak / 1e6:,.0f} MB, then {memory[-1] / 1e6:,.0f} MB"
            print(f"{precision} wave {wave + 1}: {perf_counter() - start:.1f} s, {sizes}", flush=True)
    half = (len(memory) + 1) // 2  # the engine keeps freed caches for reuse, and early waves fill that store
    growth = max(memory[half:]) / max(memory[:half]) - 1
    print(f"{dict(outcomes)}; memory {growth:+.1%} in the later waves (at most {MOST_GROWTH:+.0%})")
    return growth <= MOST_GROWTH and not any(kind.startswith("FAULT") for kind in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "load"])
    parser.add_argument("--model", default="124M")
    parser.add_argument("--precision", nargs="+", default=["float32", "int8"])
    parser.add_argument("--rounds", type=int, default=5, help="of timings, or waves of load")
    parser.add_argument("--requests", type=int, default=2, help="load: from each client in each wave")
    parser.add_argument("--llama", metavar="PYTHON", help="speed: one that has llama-cpp-python[server]")
    parser.add_argument("--flash", action="store_true", help="speed: turn its flash attention on")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    try:
        results = [{"speed": speed, "load": load}[options.what](options, each) for each in options.precision]
    except (BenchmarkError, gpt2kit.Error) as error:
        say(str(error))
        return 2
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
