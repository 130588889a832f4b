"""Checks the PyTorch engine against the CPU engine, then times it and training beside transformers."""

import os
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from time import perf_counter
from typing import Annotated, Any, Literal
from unittest.mock import patch

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

import gpt2kit
from benchmarks.shared.inputs import SIZES, save_random_model
from benchmarks.shared.measuring import (
    SAMPLING,
    TEMPERATURE,
    TOP_K,
    BenchmarkError,
    positive,
    table,
    take_turns,
    timed,
    typical,
)
from gpt2kit import GPTConfig, LanguageModel
from gpt2kit.backends.protocol import Chunk
from gpt2kit.engine.block_manager import KVCache
from gpt2kit.system.devices import gpu_has_bfloat16, inference_device
from gpt2kit.training import Example, Trainer, hardware

MOST_ERROR = 0.005  # in any float32 log-probability
MOST_KL = 0.005  # on average, in bfloat16
MOST_LOSS_GAP = 0.02
PROMPT_TOKENS, BATCH = 16, 64
SCORED_WINDOWS = 16
TRAINING_ROWS, TRAINING_STEPS, LEARNING_RATE = 8, 3, 1e-4
AS_IT_COMES, COMPILED = "transformers", "transformers compiled"
STEPS, PRECISIONS = ("plain", "fused"), ("bfloat16", "float32")
HEADERS = {
    "Against the CPU engine": "model, precision, step, largest error, mean KL, check, loading and checking",
    "Generation": f"model, precision, batch, runtime, tokens/s, against {AS_IT_COMES}, against {COMPILED}, "
    "share of bandwidth, first call",
    "Scoring": f"model, precision, runtime, tokens/s, against {AS_IT_COMES}, against {COMPILED}, loss",
    "Training": f"model, precision, runtime, tokens/s, against {AS_IT_COMES}, against {COMPILED}, loss",
}

Work = Callable[[np.ndarray], Any]  # takes token ids, [rows, time]


def log_softmax(logits: Any) -> np.ndarray:
    return torch.from_numpy(np.array(logits, np.float64)).log_softmax(-1).numpy()


def step_logits(lm: LanguageModel, prompts: list[list[int]], samples: int) -> np.ndarray:
    """The logits of four decoding steps, in which each prompt's samples go on with tokens of their own."""
    blocks, caches, rows = lm.engine.blocks, [KVCache() for _ in prompts], []

    def logits(chunks: list[Chunk]) -> np.ndarray:
        with blocks.appending(chunks):
            return lm.engine.backend.logits(chunks)

    logits([Chunk(cache, prompt) for cache, prompt in zip(caches, prompts, strict=True)])
    caches = [blocks.fork(cache, cache.length) for cache in caches for _ in range(samples)]
    for step in range(4):
        rows.append(logits([Chunk(cache, [7 * step + number]) for number, cache in enumerate(caches)]))
    return np.concatenate(rows)


def disagreement(lm: LanguageModel, reference: LanguageModel) -> tuple[float, float]:
    """The largest error in a log-probability, and the highest mean KL, of a prompt and of decoding steps.

    The steps run together and alone, after prompts of unequal lengths, and in samples that share a prompt.
    """
    random = np.random.default_rng(0)
    prompts = [random.integers(lm.config.vocab_size, size=length).tolist() for length in (126, 5, 31)]

    def all_logits(model: LanguageModel) -> list[np.ndarray]:
        return [model.logits(prompts[0]), step_logits(model, prompts, 2), step_logits(model, prompts[2:], 1)]

    errors, divergences = [], []
    for pair in zip(all_logits(lm), all_logits(reference), strict=True):
        ours, theirs = map(log_softmax, pair)
        errors.append(np.abs(ours - theirs).max())
        divergences.append((np.exp(theirs) * (theirs - ours)).sum(-1).mean())
    return np.max(errors), np.max(divergences)


def greedy_gap(lm: LanguageModel, reference: LanguageModel) -> float:
    """How far below the reference's best logit a token of the model's greedy texts ever lies.

    `generate` may pick tokens on the device, which `disagreement` does not reach.
    """
    gaps = []
    for prompts in ([[1]], [list(range(30)), [2, 3], [4]]):
        for prompt, completion in zip(prompts, lm.generate(prompts, 18, ignore_eos=True), strict=True):
            logits = reference.logits(prompt + completion.tokens)[len(prompt) - 1 : -1]
            gaps += [row.max() - row[token] for row, token in zip(logits, completion.tokens, strict=True)]
    return max(gaps)


def bytes_per_step(config: GPTConfig, precision: str, rows: int, cached: float) -> float:
    """The least that a next-token step reads: the blocks' matrices, each row's cache and the float32 head."""
    width = config.emb_dim
    numbers = config.n_layers * (12 * width**2 + rows * cached * 2 * width)
    return numbers * getattr(torch, precision).itemsize + 4 * config.vocab_size * width


def load_peer(folder: str, precision: str) -> Any:
    """transformers' model, with GELU as one kernel. OpenAI's `config.json` asks for the same in eight."""
    settings = {"dtype": getattr(torch, precision), "activation_function": "gelu_pytorch_tanh"}
    return transformers.GPT2LMHeadModel.from_pretrained(folder, **settings)


def our_generation(lm: LanguageModel, new_tokens: int, prompts: np.ndarray) -> None:
    done = lm.generate(prompts.tolist(), new_tokens, **SAMPLING)
    assert sum(len(completion.tokens) for completion in done) == len(prompts) * new_tokens


def their_generation(
    model: Any, tokenizer: Tokenizer, new_tokens: int, prompts: np.ndarray, **settings: Any
) -> None:
    if cache := settings.get("past_key_values"):
        cache.reset()
    inputs = torch.from_numpy(prompts).to(model.device)
    tokens = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=new_tokens,
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=TOP_K,
        eos_token_id=None,
        **settings,
    )[:, prompts.shape[1] :]
    assert tokens.shape == (len(prompts), new_tokens)
    tokenizer.decode_batch(tokens.tolist())


def our_scoring(lm: LanguageModel, rows: np.ndarray) -> float:
    return -np.mean([np.mean(score.logprobs) for score in lm.score(rows.tolist(), words=False)])


@torch.no_grad()
def their_scoring(model: Any, rows: np.ndarray) -> float:
    tokens = torch.from_numpy(rows).to(model.device)
    return float(model(tokens, labels=tokens, use_cache=False).loss)


def our_training(trainer: Trainer, rows: np.ndarray) -> float:
    for _ in range(TRAINING_STEPS):
        loss = trainer.step([Example(row[:-1], row[1:]) for row in rows], LEARNING_RATE)
    return float(loss)


def their_training(model: Any, optimiser: torch.optim.Optimizer, precision: str, rows: np.ndarray) -> float:
    """The step that transformers' Trainer takes: autocast, clipping and fused AdamW."""
    for _ in range(TRAINING_STEPS):
        tokens = torch.from_numpy(rows).to(model.device)
        inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
        with torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = model(inputs, labels=targets, shift_labels=targets, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    return float(loss.detach())


def ratios(results: dict[str, Any], name: str) -> list[str]:
    """How many times as fast as each peer one contender in a `race` was."""
    peers = (AS_IT_COMES, COMPILED)
    return [
        f"{results[peer][1] / results[name][1]:.2f}x" if peer in results and name not in peers else ""
        for peer in peers
    ]


@dataclass
class Benchmark:
    """One run, with the options that `gpu` describes. Each work ends by reading a result from the device."""

    device: torch.device
    precisions: list[str]
    steps: list[str]
    tokens: int
    rounds: int
    backend: str
    minutes: float

    def __post_init__(self) -> None:
        self.started, self.random = perf_counter(), np.random.default_rng(1)
        self.has_failed = False
        self.notes: list[str] = []
        self.rows: dict[str, list[list[Any]]] = {title: [] for title in HEADERS}
        # Bytes a second, reading an array that is far larger than any cache.
        block = torch.ones(2**26 if self.device.type == "cpu" else 2**29, device=self.device)
        self.bandwidth = block.nbytes / min(timed(lambda: float(block.sum()))["seconds"] for _ in range(5))

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Time on a GPU is dear, so one part that breaks does not cost the others' results."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.notes.append(f"FAILED: {what}: {type(error).__name__}: {str(error).partition(chr(10))[0]}")
            self.has_failed = True

    def has_time_for(self, what: str) -> bool:
        if is_late := perf_counter() - self.started > 60 * self.minutes:
            self.notes.append(f"Left out, past --minutes: {what}")
        return not is_late

    def race(self, works: dict[str, Work], vocab_size: int, shape: tuple[int, int]) -> dict[str, Any]:
        """Each contender's first time, median time and last result, taking turns on the same fresh input."""
        inputs = (self.random.integers(vocab_size, size=shape) for _ in count())
        first, tokens = {}, next(inputs)
        for name, work in works.items():
            with self.attempt(name):
                first[name] = timed(work, tokens)["seconds"]
        runs = take_turns(first, lambda name, tokens: timed(works[name], tokens), inputs, self.rounds)
        return {name: (first[name], typical(done), done[-1]["result"]) for name, done in runs.items()}

    def run(self, size: str, in_full: bool) -> None:
        """`in_full` adds what takes a compiler, the batch, scoring and training."""
        with tempfile.TemporaryDirectory() as folder:
            save_random_model(size, folder)
            # Through a module, so that gigabytes of random weights are not added to the disk cache.
            module = gpt2kit.GPTModel.from_pretrained(folder)
            reference = gpt2kit.load(module, device="cpu", engine="numba", draft=False, tokenizer=folder)
            del module
            for precision in self.precisions:
                if (
                    precision == "bfloat16"
                    and self.device.type != "cpu"
                    and not gpu_has_bfloat16(self.device)
                ):
                    self.notes.append(f"Left out, as the device lacks it: {size} in bfloat16")
                    continue
                models = self.checked_models(size, folder, precision, reference)
                for rows in (1, BATCH) if in_full else (1,):
                    if self.has_time_for(what := f"{size} in {precision}, batch of {rows}"):
                        with self.attempt(what):
                            self.time_generation(size, folder, precision, models, rows, in_full)
                if in_full and self.has_time_for(what := f"scoring {size} in {precision}"):
                    with self.attempt(what):
                        self.time_scoring(size, folder, precision, models)
                models.clear()
                what = f"training {size} in {precision}"
                if in_full and precision == "bfloat16" and not hardware.has_bfloat16(self.device):
                    self.notes.append(f"Left out, as the device lacks it: {what}")
                elif in_full and self.has_time_for(what):
                    with self.attempt(what):
                        self.time_training(size, folder, precision)

    def checked_models(
        self, size: str, folder: str, precision: str, reference: LanguageModel
    ) -> dict[str, LanguageModel]:
        """The steps that give the CPU engine's answers. No other is timed."""
        models = {}
        for step in self.steps:
            with self.attempt(f"{size} in {precision}, {step} step"):
                start = perf_counter()
                with patch.dict(os.environ, GPT2KIT_CUDA_STEP=step):
                    lm = gpt2kit.load(folder, precision, str(self.device), "torch")
                assert lm.engine.backend.is_fused == (step == "fused"), "Triton cannot run here"
                error, kl = disagreement(lm, reference)
                passed = error <= MOST_ERROR if precision == "float32" else kl <= MOST_KL
                # Two tokens can change places only if they are within twice the error.
                passed &= greedy_gap(lm, reference) <= 2 * error
                found = [f"{error:.1e}", f"{kl:.1e}", "passed" if passed else "FAILED"]
                seconds = f"{perf_counter() - start:.1f} s"
                self.rows["Against the CPU engine"].append([size, precision, step, *found, seconds])
                self.has_failed |= not passed
                if passed:
                    models[f"gpt2kit {step}"] = lm
        return models

    def time_generation(
        self, size: str, folder: str, precision: str, models: dict[str, Any], rows: int, compiled: bool
    ) -> None:
        new_tokens, model = self.tokens, load_peer(folder, precision).to(self.device)
        works: dict[str, Work] = {
            name: partial(our_generation, lm, new_tokens) for name, lm in models.items()
        }
        tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        works[AS_IT_COMES] = partial(their_generation, model, tokenizer, new_tokens)
        if compiled:
            backend = self.backend
            mode = "reduce-overhead" if backend == "inductor" else None
            settings = transformers.CompileConfig(fullgraph=True, dynamic=False, backend=backend, mode=mode)
            settings._compile_all_devices = True
            # One cache for all rounds: with a new one, the peer would capture its CUDA graph again each time.
            cache = transformers.StaticCache(model.config, max_cache_len=PROMPT_TOKENS + new_tokens)
            works[COMPILED] = partial(works[AS_IT_COMES], past_key_values=cache, compile_config=settings)

        results = self.race(works, model.config.vocab_size, (rows, PROMPT_TOKENS))
        for name, (first, seconds, _) in results.items():
            share = ""
            if name in models:
                read = bytes_per_step(models[name].config, precision, rows, PROMPT_TOKENS + new_tokens / 2)
                share = f"{new_tokens * read / seconds / self.bandwidth:.1%}"
            cells = [
                size,
                precision,
                rows,
                name,
                f"{rows * new_tokens / seconds:,.0f}",
                *ratios(results, name),
            ]
            self.rows["Generation"].append([*cells, share, f"{first:.2f} s"])

    def time_scoring(self, size: str, folder: str, precision: str, models: dict[str, Any]) -> None:
        model = load_peer(folder, precision).to(self.device)
        works: dict[str, Work] = {name: partial(our_scoring, lm) for name, lm in models.items()}
        works[AS_IT_COMES] = partial(their_scoring, model)
        works[COMPILED] = partial(their_scoring, torch.compile(model, backend=self.backend))
        shape = SCORED_WINDOWS, model.config.n_positions
        results = self.race(works, model.config.vocab_size, shape)
        self.add_losses("Scoring", size, precision, results, shape[0] * shape[1])

    def time_training(self, size: str, folder: str, precision: str) -> None:
        module = gpt2kit.GPTModel.from_pretrained(folder).to(self.device).train()
        works: dict[str, Work] = {"gpt2kit": partial(our_training, Trainer(module, precision=precision))}
        for name in (AS_IT_COMES, COMPILED):
            model = load_peer(folder, "float32").to(self.device).train()
            optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.1, fused=True)
            model = torch.compile(model, backend=self.backend) if name == COMPILED else model
            works[name] = partial(their_training, model, optimiser, precision)
        window = module.config.context_length
        results = self.race(works, module.config.vocab_size, (TRAINING_ROWS, window + 1))
        self.add_losses("Training", size, precision, results, TRAINING_STEPS * TRAINING_ROWS * window)

    def add_losses(self, title: str, size: str, precision: str, results: dict[str, Any], tokens: int) -> None:
        """The rows of a `race` over so many tokens, in which every contender should get the same loss."""
        for name, (_, seconds, loss) in results.items():
            speed = f"{tokens / seconds:,.0f}"
            self.rows[title].append([size, precision, name, speed, *ratios(results, name), f"{loss:.3f}"])
        assert np.ptp([loss for *_, loss in results.values()]) <= MOST_LOSS_GAP, "the losses differ"

    def report(self) -> None:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device
        print(
            f"{name}, reading {self.bandwidth / 1e9:,.0f} GB/s; torch {torch.__version__} with "
            f"{self.backend}; transformers {transformers.__version__}; "
            f"{perf_counter() - self.started:.0f} s in all."
        )
        for title, rows in self.rows.items():
            if rows:
                print(f"\n## {title}\n\n{table(HEADERS[title].split(', '), rows)}")
        print("", *self.notes, sep="\n")


def gpu(
    device: str = "cuda",
    sizes: Annotated[
        list[Literal[*SIZES, "tiny"]], "the first is also compiled, batched, scored and trained"
    ] = SIZES,
    precisions: list[Literal[*PRECISIONS]] = PRECISIONS,
    steps: Annotated[list[Literal[*STEPS]], "fused needs CUDA and Triton"] = STEPS,
    tokens: Annotated[positive, "new tokens in a sequence"] = 64,
    rounds: positive = 5,
    backend: Annotated[str, "torch.compile's, for transformers"] = "inductor",
    minutes: Annotated[float, "after this, only checks are started"] = 6,
) -> None:
    """Check the PyTorch engine against the CPU engine, then time it and training beside transformers.

    Weights are random, so nothing is downloaded. The exit status is 1 if a check fails or anything breaks.
    To try it without a GPU, add: --device cpu --sizes tiny --backend eager
    """
    warnings.filterwarnings("ignore", "`past_key_values`")  # its new name is unknown to older releases
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    chosen = torch.device(inference_device(device, "torch"))
    steps = steps if chosen.type == "cuda" else ["plain"]
    benchmark = Benchmark(chosen, precisions, steps, tokens, rounds, backend, minutes)
    try:
        for size in sizes:
            with benchmark.attempt(size):
                benchmark.run(size, in_full=size == sizes[0])
    finally:
        benchmark.report()  # after Ctrl-C or SIGTERM too
    if benchmark.has_failed:
        raise BenchmarkError("a check failed or a part broke: see FAILED above")
