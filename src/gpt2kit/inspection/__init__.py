"""Look inside the model: attention, the residual stream, and the prediction forming."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gpt2kit.checkpoints import Checkpoint, LoadOptions, Source, open_checkpoint, use_tokenizer
from gpt2kit.config import GPTConfig
from gpt2kit.data.token_ids import TokenIds, as_token_ids
from gpt2kit.engines.protocol import Engine
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.inspection.lens import read_lens
from gpt2kit.inspection.outputs import Outputs
from gpt2kit.inspection.recording import recording
from gpt2kit.inspection.trace import Candidate, Followed, Lens, Trace
from gpt2kit.model import GPTModel
from gpt2kit.modules import build_model, checkpoint_of, evaluating, read_module

__all__ = ["Candidate", "Followed", "LastPositions", "Lens", "Trace", "inspect", "inspect_last"]


class Loaded(Protocol):
    """What `gpt2kit.load` and `gpt2kit.load_classifier` return."""

    checkpoint: Checkpoint
    engine: Engine


class LastPositions(NamedTuple):
    """The attention and the logit lens at a text's last few tokens."""

    attention: NDArray[np.float32]  # [layer, head, position, tokens]
    lens_tokens: NDArray[np.int64]  # [layer + 1, position]: the likeliest next token
    lens_probabilities: NDArray[np.float32]  # [layer + 1, position]


def inspect(
    model: nn.Module | Source | Loaded,
    text: str | TokenIds | Tensor,
    *,
    top: int = 10,
    follow: str | int | Sequence[str | int] = (),
    max_tokens: int | None = None,
    **options: Unpack[LoadOptions],
) -> Trace:
    """Run a text through the model, and keep what happens on the way.

    Args:
        model: A `GPTModel`, which runs where it is and as it is, hooks included, but without dropout.
            Or a source, the result of `gpt2kit.load`, or any module that it takes.
        text: A string or token ids. They must fit the model's window.
        top: How many next tokens to keep.
        follow: Tokens, as text or ids, whose probability and rank to keep at every layer.
        max_tokens: Run only this many tokens, from the start of the text.
        options: For opening a source, as in `gpt2kit.load`.

    Returns:
        A `Trace` of NumPy arrays, with methods that draw them.
    """
    check_integer("top", top, 1)
    if max_tokens is not None:
        check_integer("max_tokens", max_tokens, 1)
    checkpoint, module = _open(model, options)
    token_ids = _encode(text, checkpoint) if isinstance(text, str) else text
    tokens = _checked_tokens(token_ids, checkpoint.config, max_tokens)
    outputs = Outputs(checkpoint)
    followed = outputs.find_all(follow)

    module = module or build_model(checkpoint, copy=False)
    with evaluating(module):
        with recording(module, len(tokens), kept=len(tokens)) as record:
            logits = module(_batch_of_one(tokens, module))[0].float().cpu()
        hidden_states = torch.stack(record.hidden_states)
        lens = read_lens(module, hidden_states, outputs.count, followed, outputs.probabilities)
    best = outputs.probabilities(logits[-1])[: outputs.count].topk(min(top, outputs.count))
    n_heads = record.attention.shape[1]

    return Trace(
        tokens=tokens,
        labels=list(map(outputs.token_label, tokens)),
        attention=record.attention.numpy(),
        hidden_states=hidden_states.numpy(),
        head_outputs=torch.stack(record.head_outputs).unflatten(-1, (n_heads, -1)).transpose(1, 2).numpy(),
        mlp_activations=torch.stack(record.mlp_activations).numpy(),
        logits=logits.numpy(),
        next_tokens=[
            Candidate(token, outputs.label(token), probability)
            for token, probability in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ],
        lens=Lens(
            tokens=lens.best_ids.numpy(),
            labels=[list(map(outputs.label, row)) for row in lens.best_ids.tolist()],
            probabilities=lens.best_probabilities.numpy(),
        ),
        followed=[
            Followed(
                token,
                outputs.label(token),
                lens.followed_probabilities[..., i].numpy(),
                lens.followed_ranks[..., i].numpy(),
            )
            for i, token in enumerate(followed)
        ],
        predicts="label" if checkpoint.config.n_labels else "next token",
    )


def inspect_last(
    model: GPTModel, token_ids: TokenIds, count: int = 1, vocab_size: int | None = None
) -> LastPositions:
    """The attention and the lens at the last `count` tokens alone: far less work and memory than a `Trace`.

    Args:
        model: It runs as in `inspect`.
        token_ids: One text's. They must fit the model's window.
        count: How many of the last tokens to keep results for.
        vocab_size: Ids from here up only pad the model's table, and are never predicted.
    """
    check_integer("count", count, 1)
    tokens = _checked_tokens(token_ids, model.config)
    with evaluating(model):
        with recording(model, len(tokens), kept=min(count, len(tokens))) as record:
            model.trf_blocks(model.embed(_batch_of_one(tokens, model)))
        lens = read_lens(model, torch.stack(record.hidden_states), vocab_size)
    return LastPositions(record.attention.numpy(), lens.best_ids.numpy(), lens.best_probabilities.numpy())


def _open(model: object, options: LoadOptions) -> tuple[Checkpoint, GPTModel | None]:
    """The model's checkpoint, and the user's own `GPTModel` if that is what must run."""
    if isinstance(model, GPTModel) and len(model.attention_layers) == len(model.trf_blocks):
        return read_module(model, **options), model
    if isinstance(model, nn.Module):
        return checkpoint_of(model, **options), None
    if isinstance(model, str | os.PathLike):
        return open_checkpoint(model, **options), None
    if isinstance(checkpoint := getattr(model, "checkpoint", None), Checkpoint):
        hooked = getattr(getattr(model, "engine", None), "module", None)
        return use_tokenizer(replace(checkpoint), options.get("tokenizer")), hooked
    raise ArgumentError(f"model must be a GPTModel or a source such as '124M', not {type(model).__name__}")


def _encode(text: str, checkpoint: Checkpoint) -> list[int]:
    """As the model is used: a prompt for a language model, and a whole text for a classifier."""
    if not text:
        return []
    ending = checkpoint.tokenizer.suffix_ids if checkpoint.config.n_labels else ()
    return [*checkpoint.tokenizer.encode_prompt(text), *ending]


def _checked_tokens(
    token_ids: TokenIds | Tensor, config: GPTConfig, max_tokens: int | None = None
) -> list[int]:
    if isinstance(token_ids, Tensor | np.ndarray) and token_ids.ndim == 2 and len(token_ids) == 1:
        token_ids = token_ids[0]  # as text_to_token_ids gives them
    if (
        not isinstance(token_ids, list | tuple | range | np.ndarray | Tensor)
        or getattr(token_ids, "ndim", 1) != 1
    ):
        raise ArgumentError(f"text must be a string or one text's token ids, not {type(token_ids).__name__}")
    token_ids = token_ids[:max_tokens]
    if len(token_ids) == 0:
        raise ArgumentError("the text is empty: give at least one token to inspect")
    if len(token_ids) > config.context_length:
        raise ArgumentError(
            f"the text has {len(token_ids):,} tokens and the model's window holds {config.context_length:,}: "
            "inspect a shorter text, or only its start with max_tokens (--max-tokens)"
        )
    return as_token_ids(token_ids, config.vocab_size).tolist()


def _batch_of_one(tokens: list[int], model: GPTModel) -> Tensor:
    return torch.tensor([tokens], device=model.tok_emb.weight.device)
