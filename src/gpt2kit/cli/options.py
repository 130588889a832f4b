"""Options that several commands share."""

import dataclasses
import json
import sys
from typing import Annotated, Any

from typer import Option

Model = Annotated[str, Option("--model", "-m", help="A size (124M, 355M, ...), Hub id, folder or file.")]
Precision = Annotated[str, Option(help="float32 (exact), int8 (CPU) or bfloat16 (GPU).")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1 or mps.")]
EngineName = Annotated[str, Option("--engine", help="auto, numba or torch.")]
Threads = Annotated[int | None, Option(help="CPU threads. Default: the cores this process may use.")]
NHeads = Annotated[int | None, Option(help="Attention heads, for a file that does not say.")]
TokenizerSource = Annotated[
    str | None, Option("--tokenizer", help="Where to find a tokenizer, for a file that has none.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line.")]

MaxNewTokens = Annotated[int, Option("--max-new-tokens", "-n", help="The most tokens to add.")]
Temperature = Annotated[
    float | None, Option(help="0 is greedy; higher is more varied. Default: 0, or 1 with a sampling option.")
]
TopK = Annotated[int | None, Option(help="Sample from the K likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample from the likeliest tokens that together reach P.")]
MinP = Annotated[float | None, Option(help="Drop tokens less than this share as likely as the best.")]
FrequencyPenalty = Annotated[float, Option(help="Taken from a token's logit for each time it was generated.")]
PresencePenalty = Annotated[float, Option(help="Taken from a token's logit once it has been generated.")]
Seed = Annotated[int | None, Option(help="Fixes the sampled text.")]
Stop = Annotated[list[str] | None, Option(help="End before this text. May be repeated.")]
IgnoreEos = Annotated[bool, Option("--ignore-eos", help="Go on past the end-of-text token.")]
Truncate = Annotated[bool, Option("--truncate", help="Keep the end of a prompt that is too long.")]


def print_json(record: Any) -> None:
    """A dict or dataclass, on one line."""
    print(json.dumps(record, default=dataclasses.asdict), flush=True)


_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """At a terminal, control characters in a model's text are shown, not obeyed."""
    return text.translate(_CONTROLS) if sys.stdout.isatty() else text
