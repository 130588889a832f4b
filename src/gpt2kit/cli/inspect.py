import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gpt2kit
from gpt2kit.cli import options
from gpt2kit.errors import ArgumentError, require_extra

_PICTURES = ("head", "layer", "heads", "lens", "next")


@options.expand_groups
def inspect(
    text: Annotated[str, Argument(help="The text to run, or - for standard input.")],
    out: Annotated[Path | None, Option(help="A folder for the pictures. Without it, none are drawn.")] = None,
    model: options.Model = "124M",
    layer: Annotated[int, Option(help="The layer of head.png and layer.png, from 0.")] = 0,
    head: Annotated[int, Option(help="The head of head.png, from 0.")] = 0,
    top: Annotated[int, Option(help="How many next tokens to list.")] = 10,
    start: Annotated[
        int | None, Option(help="The first token to draw, from 0. Default: a long text shows its end.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace pictures that are there.")] = False,
    *,
    opening: options.CheckpointGroup,
    json: options.Json = False,
) -> None:
    """Draw attention and the prediction forming, and list the likeliest next tokens.

    gpt2kit inspect "The Eiffel Tower is in the city of" --out pictures

    gpt2kit inspect "Mr Jones met Mr" --out pictures --layer 5 --head 5 --overwrite
    """
    from gpt2kit.data.text import read_text
    from gpt2kit.system.atomic import atomic_path, check_destination

    paths = [out / f"{name}.png" for name in _PICTURES] if out else []
    if out:
        require_extra("matplotlib", "gpt2kit inspect")
        if out.exists() and not out.is_dir():
            raise ArgumentError(f"{out} is a file: --out names a folder for the pictures")
    for path in paths:
        check_destination(path, overwrite)
    text = read_text(text).removesuffix("\n") if text == "-" else text
    trace = gpt2kit.inspect(model, text, top=top, **vars(opening))
    if out:
        figures = [
            trace.plot_head(layer, head, start),
            trace.plot_heads(layer, start),
            trace.plot_heads(start=start),
            trace.plot_lens(start),
            trace.plot_next(),
        ]
        for path, figure in zip(paths, figures, strict=True):
            with atomic_path(path, overwrite) as temporary:
                figure.savefig(temporary, format="png")

    if json:
        next_tokens = [candidate._asdict() for candidate in trace.next_tokens]
        files = list(map(str, paths))
        options.print_json(
            {"tokens": trace.tokens, "labels": trace.labels, "next_tokens": next_tokens, "files": files}
        )
        return
    for candidate in trace.next_tokens:
        print(f"{candidate.probability:6.1%}  {candidate.label}")
    if out:
        print(f"Wrote {', '.join(path.name for path in paths)} in {out}", file=sys.stderr)
