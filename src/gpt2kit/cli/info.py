"""gpt2kit info"""

from dataclasses import asdict
from typing import Annotated

from typer import Argument

from gpt2kit.cli import options


def info(
    source: Annotated[str, Argument(help="A size (124M, 355M, ...), Hub id, folder or file.")] = "124M",
    n_heads: options.NHeads = None,
    json: options.Json = False,
) -> None:
    """Show a model's format, shape and parameter count, without loading or downloading its weights.

    \b
    gpt2kit info 355M
    gpt2kit info models/124M/model.ckpt --json
    """
    from gpt2kit.checkpoints import describe

    checkpoint = describe(source, n_heads=n_heads)
    config = checkpoint.config
    if json:
        options.print_json(
            {
                "name": checkpoint.name,
                "format": checkpoint.format,
                "n_parameters": config.n_parameters,
                **asdict(config),
                "ff_dim": config.inner_dim,
                "labels": checkpoint.labels,
                "template": checkpoint.template,
                "has_weights": bool(checkpoint.tensors),
            }
        )
        return
    head = "tied to the embedding" if config.tie_head else "its own weights"
    rows = {
        "model": checkpoint.name,
        "format": checkpoint.format,
        "parameters": f"{config.n_parameters:,} ({4 * config.n_parameters / 1e6:,.0f} MB in float32)",
        "layers": config.n_layers,
        "width": config.emb_dim,
        "heads": config.n_heads,
        "feed-forward": f"{config.inner_dim:,}, {config.activation}",
        "context": f"{config.context_length:,} tokens",
        "vocabulary": f"{config.vocab_size:,} tokens",
        "output head": f"labels {', '.join(map(repr, checkpoint.labels))}" if checkpoint.labels else head,
        "template": checkpoint.template and repr(checkpoint.template["prompt"]),
        "weights": None if checkpoint.tensors else "not on this computer",
    }
    for name, value in rows.items():
        if value:
            print(f"{name:<14}{value}")
