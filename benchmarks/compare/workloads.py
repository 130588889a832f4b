"""The rows of the table, with their targets, and the text that they run on."""

import argparse
import inspect
import os
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

from tokenizers import Tokenizer

from benchmarks.compare.environments import BenchmarkError

WINDOW = 1024


@dataclass(frozen=True)
class Row:
    title: str
    action: str  # the worker's
    prompts: int
    prompt_tokens: int
    new_tokens: int
    counted_tokens: int  # the rate is this many over the time
    targets: tuple[float, float]  # on 124M: float32 against exact peers, int8 against usable ones

    @property
    def expected_tokens(self) -> int:
        return self.prompts * self.new_tokens or self.prompt_tokens - 1


ROWS = {
    "generate": Row("generate 128 tokens", "generate", 1, 16, 128, 128, (2, 2)),
    # The first token comes from reading the prompt, so the clock starts there and 128 more follow.
    "long": Row("128 after a 768-token prompt", "after_prompt", 1, 768, 129, 128, (1.75, 2)),
    "batch": Row("16 prompts, 64 tokens each", "generate", 16, 16, 64, 16 * 64, (1.4, 2.5)),
    "prompt": Row("read a 512-token prompt", "generate", 1, 512, 1, 512, (1.2, 1.6)),
    "score": Row("score a 1,024-token window", "score", 1, WINDOW, 0, WINDOW, (1.2, 1.6)),
}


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
            if text[0] == " " and text[1:2].isupper() and self.tokenizer.encode(text).ids == tokens:
                return text
        raise BenchmarkError("the text has too few passages for so many rounds: lower --rounds")

    def quality_windows(self) -> dict[str, list[int]]:
        code = self.tokenizer.encode(inspect.getsource(argparse.HelpFormatter)).ids
        return {"prose": self.tokens[:WINDOW], "code": code[:WINDOW]}
