"""gpt2kit generate"""

import sys
import time
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gpt2kit.cli import options as o
from gpt2kit.errors import ArgumentError
from gpt2kit.generation.options import Options

if TYPE_CHECKING:
    from gpt2kit.generation.sequence import Completion


@o.expand_groups
def generate(
    prompt: Annotated[str | None, Argument(help="The text to continue; - reads standard input.")] = None,
    model: o.Model = "124M",
    *,
    generation: o.GenerationGroup,
    file: Annotated[str | None, Option(help="Run each line of this file as a prompt, together.")] = None,
    input: Annotated[str, Option(help="An instruction model's second field.")] = "",
    raw: Annotated[bool, Option("--raw", help="Skip an instruction model's template.")] = False,
    draft: Annotated[bool, Option(help="Speculative decoding. It never changes the text.")] = True,
    loading: o.LoadGroup,
    json: o.Json = False,
) -> None:
    """Continue a prompt.

    \b
    gpt2kit generate "Every effort moves you" -n 10
    gpt2kit generate "Once upon a time" -m 355M --temperature 0.8 --top-k 50 --seed 1
    gpt2kit generate --file prompts.txt --precision int8 --json
    """
    settings = dict(vars(generation))
    Options.from_keywords(settings)  # a mistake should not wait for a download
    prompts = _prompts(prompt, file)

    from gpt2kit.language_model import load

    lm = load(model, draft=draft, **vars(loading))
    echoes = raw or not lm.checkpoint.template  # an answer does not go on from its instruction
    settings |= {"input": input, "raw": raw}
    if sys.stderr.isatty() and draft and generation.max_new_tokens > 1:
        lm.engine.draft()  # so that a first run's notice does not land inside the text
    _ = lm.tokenizer  # loading it is not part of the speed
    started, tokens = time.perf_counter(), 0
    if file is None and not json:
        (sequence,) = lm.sequences(prompts, **settings)
        print(o.printable(prompts[0]) if echoes else "", end="", flush=True)
        for piece in lm.follow(sequence):
            print(o.printable(piece), end="", flush=True)
        print(flush=True)
        tokens = len(sequence.completion().tokens)
    else:
        for text, done in zip(prompts, lm.generate_each(prompts, **settings), strict=True):
            _show(text, done, echoes, json)
            tokens += len(done.tokens)
    if sys.stderr.isatty():
        seconds = time.perf_counter() - started
        print(f"{tokens} tokens in {seconds:.2f} s, {tokens / seconds:.0f} tokens/s", file=sys.stderr)


def _prompts(prompt: str | None, file: str | None) -> list[str]:
    if (prompt is None) == (file is None):
        raise ArgumentError('give either a prompt or --file, as in: gpt2kit generate "Once upon a time"')
    if prompt is not None and prompt != "-":
        return [prompt]
    from gpt2kit.data.text import name_of, read_text

    if file is None:
        return [read_text("-").removesuffix("\n")]  # as `echo` and editors add it
    # A space at the end of a line cannot be seen, and derails GPT-2, whose words bring their own.
    if lines := [line.rstrip() for line in read_text(file).split("\n") if line.strip()]:
        return lines
    raise ArgumentError(f"{name_of(file)} has no prompts: write one on each line")


def _show(prompt: str, done: "Completion", echoes: bool, as_json: bool) -> None:
    if as_json:
        fields = {name: getattr(done, name) for name in ("text", "tokens", "finish_reason")}
        o.print_json({"prompt": prompt, **fields})
    else:
        print(o.printable(prompt + done.text if echoes else done.text), end="\n\n", flush=True)
