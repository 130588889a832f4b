"""Checks the PyTorch engine against the CPU engine, then times it and training beside transformers.

    python -m benchmarks.gpu
    python -m benchmarks.gpu --device cpu --sizes tiny --backend eager     # tries the script itself

Weights are random, so nothing is downloaded. The exit status is 1 if a check fails or anything breaks.
"""

import argparse
import itertools
import signal
import statistics
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.bfloat16 import MOST_KL
from benchmarks.compare.adapters import TEMPERATURE, TOP_K
from benchmarks.compare.timing import take_turns
from benchmarks.random_weights import random_checkpoint
from gpt2kit import Error, LanguageModel
from gpt2kit.checkpoints import Checkpoint
from gpt2kit.checkpoints.formats import huggingface
from gpt2kit.config import SIZES
from gpt2kit.engines import create_engine
from gpt2kit.engines.protocol import Engine, Run
from gpt2kit.engines.pytorch import TorchEngine
from gpt2kit.engines.pytorch.steps import STEPS
from gpt2kit.modules import build_model
from gpt2kit.system.devices import gpu_has_bfloat16, inference_device
from gpt2kit.tokenizer import Tokenizer
from gpt2kit.training import Example, Trainer, hardware

MOST_ERROR = 0.005  # in any float32 log-probability
MOST_LOSS_GAP = 0.02
PROMPT_TOKENS, BATCH = 16, 64
TRAINING_ROWS, TRAINING_STEPS, LEARNING_RATE = 8, 3, 1e-4
AS_IT_COMES, COMPILED = "transformers", "transformers compiled"
TARGETS = {(1, AS_IT_COMES): 10, (1, COMPILED): 2, (BATCH, COMPILED): 2}
TRAINING_TARGET = 1.5

Work = Callable[[np.ndarray], Any]  # takes token ids, [rows, time]


def mixed_logprobs(engine: Engine) -> np.ndarray:
    """Prompts of unequal lengths, steps together and alone, draft tokens, rollbacks and a fork."""
    random = np.random.default_rng(0)
    caches, rows = [engine.new_cache(160) for _ in range(3)], []
    for counts in ([126, 5, 31], [1, 1, 1], [1, 4, 1], [1, 1, 20], [1], [1], [3]):
        tokens = [random.integers(engine.config.vocab_size, size=count).tolist() for count in counts]
        rows += engine.logits([Run(caches[i], part, min(len(part), 8)) for i, part in enumerate(tokens)])
        caches[1].length -= 1
        caches[2] = engine.fork(caches[0], caches[0].length - 1, 160)
    return torch.from_numpy(np.array([row.values for row in rows])).double().log_softmax(-1).numpy()


def greedy_gap(checkpoint: Checkpoint, engine: Engine, reference: Engine) -> float:
    """How far below the reference's best logit a token of the engine's greedy texts ever lies.

    `generate` may sample on the device, which `mixed_logprobs` does not reach.
    """
    ours = LanguageModel(checkpoint, engine, prefix_cache=False)
    theirs = LanguageModel(checkpoint, reference)
    gaps = []
    for prompts in ([[1]], [list(range(30)), [2, 3], [4]]):
        for prompt, completion in zip(prompts, ours.generate(prompts, 18, ignore_eos=True), strict=True):
            logits = theirs.logits(prompt + completion.tokens)[len(prompt) - 1 : -1]
            gaps += [row.max() - row[token] for row, token in zip(logits, completion.tokens, strict=True)]
    return max(gaps)


def bytes_per_step(engine: TorchEngine, rows: int, cached: float) -> float:
    """The least that a next-token step reads: the blocks, the head, and each row's cache."""
    model, config = engine.network.model, engine.config
    weights = sum(tensor.nbytes for tensor in (*model.trf_blocks.parameters(), model.out_head.weight))
    return weights + rows * cached * 2 * config.n_layers * config.emb_dim * engine.network.dtype.itemsize


def our_generation(lm: LanguageModel, new_tokens: int, prompts: np.ndarray) -> None:
    done = lm.generate(prompts.tolist(), new_tokens, temperature=TEMPERATURE, top_k=TOP_K, ignore_eos=True)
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
    tokenizer.backend.decode_batch(tokens.tolist())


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


def against(ratio: float, target: float | None) -> str:
    return f"{ratio:.2f}x" + (f" ({'meets' if ratio >= target else 'misses'} {target}x)" if target else "")


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.started = arguments, perf_counter()
        self.device = torch.device(inference_device(arguments.device, "torch"))
        self.random = np.random.default_rng(1)
        self.has_failed = False
        self.notes: list[str] = []
        self.checks = [
            "model | precision | step | largest error | mean KL | check | loading, compiling and checking"
        ]
        self.generation = [
            f"model | precision | batch | runtime | tokens/s | against {AS_IT_COMES} | against {COMPILED} | "
            "share of bandwidth | first call"
        ]
        self.training = ["model | precision | tokens/s | transformers | ratio | loss | transformers' loss"]
        self.bandwidth = self.measure_bandwidth()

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
        if is_late := perf_counter() - self.started > 60 * self.arguments.minutes:
            self.notes.append(f"Left out, past --minutes: {what}")
        return not is_late

    def timed(self, work: Callable[[], Any]) -> dict[str, Any]:
        """`work` ends by reading a result, which waits for the device."""
        start = perf_counter()
        result = work()
        return {"seconds": perf_counter() - start, "result": result}

    def measure_bandwidth(self) -> float:
        """Bytes a second, reading an array far larger than any cache."""
        block = torch.ones(2**26 if self.device.type == "cpu" else 2**29, device=self.device)
        return block.nbytes / min(self.timed(lambda: float(block.sum()))["seconds"] for _ in range(5))

    def race(self, works: dict[str, Work], vocab_size: int, shape: tuple[int, int]) -> dict[str, Any]:
        """Each contender's first time, median time and last result, taking turns on the same fresh input."""
        first, tokens = {}, self.random.integers(vocab_size, size=shape)
        for name, work in works.items():
            with self.attempt(name):
                first[name] = self.timed(partial(work, tokens))["seconds"]

        def turn(tokens: np.ndarray, name: str) -> dict[str, Any]:
            return self.timed(partial(works[name], tokens))

        turns = (partial(turn, self.random.integers(vocab_size, size=shape)) for _ in itertools.count())
        return {
            name: (first[name], statistics.median(run["seconds"] for run in runs[1:]), runs[-1]["result"])
            for name, runs in take_turns(list(first), turns, self.arguments.rounds, None).items()
        }

    def run(self, size: str, in_full: bool) -> None:
        """`in_full` adds what takes a compiler, the batch and training."""
        checkpoint = random_checkpoint(size, self.device)
        reference = create_engine(checkpoint, device="cpu", engine="numba")
        expected = mixed_logprobs(reference)
        with tempfile.TemporaryDirectory() as folder:
            huggingface.write(checkpoint, folder)
            for precision in self.arguments.precisions:
                if (
                    precision == "bfloat16"
                    and self.device.type != "cpu"
                    and not gpu_has_bfloat16(self.device)
                ):
                    self.notes.append(f"Left out, as the device lacks it: {size} in bfloat16")
                    continue
                engines = self.checked_engines(checkpoint, precision, reference, expected)
                for rows in (1, BATCH) if in_full else (1,):
                    if self.has_time_for(what := f"{size} in {precision}, batch of {rows}"):
                        with self.attempt(what):
                            self.time_generation(checkpoint, folder, precision, engines, rows, in_full)
                engines.clear()
                what = f"training {size} in {precision}"
                if in_full and precision == "bfloat16" and not hardware.has_bfloat16(self.device):
                    self.notes.append(f"Left out, as the device lacks it: {what}")
                elif in_full and self.has_time_for(what):
                    with self.attempt(what):
                        self.time_training(checkpoint, folder, precision)

    def checked_engines(
        self, checkpoint: Checkpoint, precision: str, reference: Engine, expected: np.ndarray
    ) -> dict[str, TorchEngine]:
        """The steps that give the CPU engine's answers. No other is timed."""
        engines = {}
        for step in self.arguments.steps or (STEPS if self.device.type == "cuda" else ["plain"]):
            with self.attempt(f"{checkpoint.name} in {precision}, {step} step"):
                start = perf_counter()
                engine = TorchEngine(checkpoint, precision, str(self.device), step=step)
                difference = expected - mixed_logprobs(engine)
                error, kl = np.abs(difference).max(), (np.exp(expected) * difference).sum(-1).mean()
                passed = error <= MOST_ERROR if precision == "float32" else kl <= MOST_KL
                # Two tokens can change places only if they are within twice the error.
                passed &= greedy_gap(checkpoint, engine, reference) <= 2 * error
                verdict = "passed" if passed else "FAILED"
                self.checks.append(
                    f"{checkpoint.name} | {precision} | {step} | {error:.1e} | {kl:.1e} | {verdict} | "
                    f"{perf_counter() - start:.1f} s"
                )
                self.has_failed |= not passed
                if passed:
                    engines[f"gpt2kit {step}"] = engine
        return engines

    def peer(self, folder: str, precision: str) -> Any:
        """With GELU as one kernel. OpenAI's `config.json` asks for the same function in eight."""
        settings = {"dtype": getattr(torch, precision), "activation_function": "gelu_pytorch_tanh"}
        model = transformers.GPT2LMHeadModel.from_pretrained(folder, **settings)
        return model.to(self.device)

    def time_generation(
        self,
        checkpoint: Checkpoint,
        folder: str,
        precision: str,
        engines: dict[str, TorchEngine],
        rows: int,
        compiled: bool,
    ) -> None:
        new_tokens, model = self.arguments.tokens, self.peer(folder, precision)
        works: dict[str, Work] = {
            name: partial(our_generation, LanguageModel(checkpoint, engine), new_tokens)
            for name, engine in engines.items()
        }
        works[AS_IT_COMES] = partial(their_generation, model, checkpoint.tokenizer, new_tokens)
        if compiled:
            backend = self.arguments.backend
            mode = "reduce-overhead" if backend == "inductor" else None
            settings = transformers.CompileConfig(fullgraph=True, dynamic=False, backend=backend, mode=mode)
            settings._compile_all_devices = True
            # One cache for all rounds: with a new one, the peer would capture its CUDA graph again each time.
            cache = transformers.StaticCache(model.config, max_cache_len=PROMPT_TOKENS + new_tokens)
            works[COMPILED] = partial(works[AS_IT_COMES], past_key_values=cache, compile_config=settings)

        results = self.race(works, checkpoint.config.vocab_size, (rows, PROMPT_TOKENS))
        for name, (first, seconds, _) in results.items():
            ratios, share = ["", ""], ""
            if name in engines:
                ratios = [
                    against(results[peer][1] / seconds, TARGETS.get((rows, peer))) if peer in results else ""
                    for peer in (AS_IT_COMES, COMPILED)
                ]
                read = new_tokens * bytes_per_step(engines[name], rows, PROMPT_TOKENS + new_tokens / 2)
                share = f"{read / seconds / self.bandwidth:.1%}"
            cells = [checkpoint.name, precision, rows, name, f"{rows * new_tokens / seconds:,.0f}", *ratios]
            self.generation.append(" | ".join(map(str, [*cells, share, f"{first:.2f} s"])))

    def time_training(self, checkpoint: Checkpoint, folder: str, precision: str) -> None:
        config, model = checkpoint.config, self.peer(folder, "float32").train()
        optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.1, fused=True)
        trainer = Trainer(build_model(checkpoint).to(self.device), precision=precision)
        works: dict[str, Work] = {
            "gpt2kit": partial(our_training, trainer),
            AS_IT_COMES: partial(their_training, model, optimiser, precision),
        }
        results = self.race(works, config.vocab_size, (TRAINING_ROWS, config.context_length + 1))
        (_, ours, our_loss), (_, theirs, their_loss) = results["gpt2kit"], results[AS_IT_COMES]
        tokens = TRAINING_STEPS * TRAINING_ROWS * config.context_length
        self.training.append(
            f"{checkpoint.name} | {precision} | {tokens / ours:,.0f} | {tokens / theirs:,.0f} | "
            f"{against(theirs / ours, TRAINING_TARGET)} | {our_loss:.3f} | {their_loss:.3f}"
        )
        assert abs(our_loss - their_loss) <= MOST_LOSS_GAP, "the same steps gave another loss"

    def report(self) -> None:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device
        print(
            f"{name}, reading {self.bandwidth / 1e9:,.0f} GB/s; torch {torch.__version__} with "
            f"{self.arguments.backend}; transformers {transformers.__version__}; "
            f"{perf_counter() - self.started:.0f} s in all. The targets are for an H100."
        )
        tables = {
            "Against the CPU engine": self.checks,
            "Generation": self.generation,
            "Training": self.training,
        }
        for title, (header, *rows) in tables.items():
            lines = [header, " | ".join(["---"] * (header.count("|") + 1)), *rows]
            print(f"\n## {title}\n", *(f"| {line} |" for line in lines), sep="\n")
        print("", *self.notes, sep="\n")


def quieten_transformers() -> None:
    warnings.filterwarnings("ignore", "`past_key_values`")  # its new name is unknown to older releases
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    precisions = ["bfloat16", "float32"]
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--sizes",
        nargs="+",
        choices=[*SIZES, "tiny"],
        default=list(SIZES),
        help="only the first is also compiled, batched and trained",
    )
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--steps", nargs="+", choices=STEPS, help="default: all on CUDA, and plain elsewhere")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens a sequence")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--backend", default="inductor", help="torch.compile's, for transformers")
    parser.add_argument("--minutes", type=float, default=6, help="after this, only checks are started")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    quieten_transformers()
    try:
        benchmark = Benchmark(arguments)
    except Error as error:
        parser.exit(1, f"{error}\n")
    try:
        for size in arguments.sizes:
            with benchmark.attempt(size):
                benchmark.run(size, in_full=size == arguments.sizes[0])
    finally:
        benchmark.report()
    return int(benchmark.has_failed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a job's time limit leaves a report
    sys.exit(main())
