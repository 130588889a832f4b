"""The rows of the table, with their targets, and the text that they run on."""

import argparse
import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from typing import Any

from tokenizers import Tokenizer

from benchmarks.compare.environments import BenchmarkError
from benchmarks.compare.runtimes import OUR_FLOAT32, OURS

WINDOW = 1024
HELLASWAG_ITEMS = 200
LIBRARIES = ("transformers", "llama", "ctranslate2", "openvino", "onnxruntime")


@dataclass(frozen=True)
class Control:
    """The row's first prompt without its options. gpt2kit runs it in the same turn, from an empty cache."""

    title: str
    limit: float  # the row's time may be this many times the control's


@dataclass(frozen=True)
class Row:
    title: str
    action: str  # the worker's
    prompts: int = 1
    prompt_tokens: int = 16  # of each, not counting a shared prefix
    new_tokens: int = 0
    prefix_tokens: int = 0
    counted_tokens: int = 0  # the rate is this many over the time; with 0 the time itself is shown
    # The precisions that take part, each with its target on 124M against the fastest peer of its class.
    targets: Mapping[str, float | None] = field(default_factory=lambda: {OUR_FLOAT32: None})
    libraries: tuple[str, ...] = LIBRARIES  # the peers that can do this work
    options: Mapping[str, Any] = field(default_factory=dict)  # for the action, and not for its control
    control: Control | None = None


def _rate_row(title: str, action: str, sizes: tuple[int, int, int], counted: int, *targets: float) -> Row:
    return Row(title, action, *sizes, counted_tokens=counted, targets=dict(zip(OURS, targets, strict=True)))


def _processor_row(name: str, value: Any) -> Row:
    control = Control("without it", 1 / 0.9)
    options = {name: value}
    return Row(
        f"128 tokens with {name}", "generate", 1, 16, 128, libraries=(), options=options, control=control
    )


ROWS = {
    # Sizes are prompts, tokens in each and new tokens. Targets are for float32, int16 and int8.
    "generate": _rate_row("generate 128 tokens", "generate", (1, 16, 128), 128, 2.6, 3, 3.3),
    # The first token comes from reading the prompt, so the clock starts there and 128 more follow.
    "long": _rate_row("128 after a 768-token prompt", "after_prompt", (1, 768, 129), 128, 2.2, 2.6, 2.8),
    "batch": _rate_row("16 prompts, 64 tokens each", "generate", (16, 16, 64), 16 * 64, 1.7, 2.6, 3),
    "prompt": _rate_row("read a 512-token prompt", "generate", (1, 512, 1), 512, 1.2, 2, 2),
    "score": _rate_row("score a 1,024-token window", "score", (1, WINDOW, 0), WINDOW, 1.45, 2.4, 2),
    "options": Row(
        "score 16 options after 400 tokens",
        "score_options",
        prompts=16,
        prompt_tokens=6,
        prefix_tokens=400,
        libraries=("transformers", "llama", "openvino", "onnxruntime"),
        control=Control("one option", 1.6),
    ),
    "shared": Row(
        "16 prompts that share 400 tokens",
        "after_prefix",
        prompts=16,
        prompt_tokens=8,
        new_tokens=8,
        prefix_tokens=400,
        targets={OUR_FLOAT32: 1.5},
        control=Control("one prompt", 2.8),
    ),
    "cached": Row(
        "first token after a cached prefix",
        "after_prefix",
        prompt_tokens=8,
        new_tokens=1,
        prefix_tokens=400,
        options={"read_before": True},
        control=Control("unread", 1 / 5),
    ),
    "beams": Row(
        "5 beams of 64 tokens",
        "beam_search",
        new_tokens=64,
        libraries=("transformers", "ctranslate2", "openvino"),
        options={"beams": 5},
    ),
    "hellaswag": Row(
        f"{HELLASWAG_ITEMS} HellaSwag items",
        "multiple_choice",
        targets={OUR_FLOAT32: 6},
        libraries=("lm_eval",),
    ),
    "repetition_penalty": _processor_row("repetition_penalty", 1.2),
    "no_repeat_ngram_size": _processor_row("no_repeat_ngram_size", 2),
    "min_new_tokens": _processor_row("min_new_tokens", 128),
    "bad_words": _processor_row("bad_words", [" the United States", " war", " however"]),
}


def find_hellaswag() -> Path | None:
    """HellaSwag's validation items, with `ctx`, `endings` and `label`, if GPT2KIT_DATA has them."""
    path = Path(os.environ.get("GPT2KIT_DATA", ""), "hellaswag_val.jsonl").resolve()
    return path if path.is_file() else None


def find_prose() -> tuple[str, str]:
    """A name and a text: WikiText-2 from GPT2KIT_DATA, or else what every Python has."""
    if not (folder := os.environ.get("GPT2KIT_DATA")):
        return "Python's language reference", " ".join(" ".join(topics.values()).split())
    path = Path(folder) / "wiki.test.raw"
    if not path.is_file():
        raise BenchmarkError(f"{path} is missing: point GPT2KIT_DATA at a folder that has it, or unset it")
    return "WikiText-2", path.read_text(encoding="utf-8")


class Corpus:
    def __init__(self, tokenizer: Tokenizer, prose: str, seed: int) -> None:
        self.tokenizer = tokenizer
        self.tokens = tokenizer.encode(prose).ids
        self.starts = list(range(len(self.tokens) - WINDOW))
        Random(seed).shuffle(self.starts)

    def fresh(self, length: int) -> str:
        """A passage of exactly `length` tokens, from a place where no earlier one started."""
        while self.starts:
            start = self.starts.pop()
            tokens = self.tokens[start : start + length]
            text = self.tokenizer.decode(tokens)
            # So that one passage after another has the tokens of each.
            joins_cleanly = text[0] == " " and text[1:2].isupper() and not text[-1].isspace()
            if joins_cleanly and self.tokenizer.encode(text).ids == tokens:
                return text
        raise BenchmarkError("the text has too few passages for so many rounds: lower --rounds")

    def quality_windows(self) -> dict[str, list[int]]:
        code = self.tokenizer.encode(inspect.getsource(argparse.HelpFormatter)).ids
        return {"prose": self.tokens[:WINDOW], "code": code[:WINDOW]}
