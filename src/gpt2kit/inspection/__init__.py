"""Look inside the model: attention, the residual stream, and the prediction forming."""

import os
from dataclasses import replace
from typing import Protocol

from torch import nn

from gpt2kit.checkpoints import Checkpoint, Source, open_checkpoint, use_tokenizer
from gpt2kit.engines.protocol import check_tokens
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.inspection.recording import evaluating, likeliest, record
from gpt2kit.inspection.trace import Candidate, Lens, Trace
from gpt2kit.model import GPTModel
from gpt2kit.modules import build_model, checkpoint_of
from gpt2kit.system.terminal import escape, token_label
from gpt2kit.tokenizer import Tokenizer

__all__ = ["Candidate", "Lens", "Trace", "inspect"]


class Loaded(Protocol):
    """What `gpt2kit.load` and `gpt2kit.load_classifier` return."""

    checkpoint: Checkpoint


def inspect(
    model: nn.Module | Source | Loaded,
    text: str,
    *,
    top: int = 10,
    n_heads: int | None = None,
    tokenizer: Source | Tokenizer | None = None,
) -> Trace:
    """Run a text through a `GPTModel`, a source or a loaded model, and keep the `top` next tokens.

    A `GPTModel` runs where it is and as it is, hooks included, but without dropout.
    """
    check_integer("top", top, 1)
    checkpoint = _checkpoint(model, n_heads, tokenizer)
    vocabulary = checkpoint.tokenizer
    config = checkpoint.config
    tokens = vocabulary.encode(text)
    if not tokens:
        raise ArgumentError("the text is empty: give at least one token to inspect")
    if len(tokens) > config.context_length:
        raise ArgumentError(
            f"the text has {len(tokens):,} tokens and the model's window holds {config.context_length:,}: "
            "inspect a shorter text"
        )
    check_tokens(tokens, config.vocab_size)

    module = model if isinstance(model, GPTModel) else build_model(checkpoint)
    limit = None if config.n_labels else vocabulary.vocab_size  # padding ids have no text
    with evaluating(module):
        attention, states = record(module, tokens)
        lens_ids, lens_shares = (part[..., 0] for part in likeliest(module, states, 1, limit))
        next_ids, next_shares = (part[0].tolist() for part in likeliest(module, states[-1, -1:], top, limit))

    def name(output: int) -> str:
        if config.n_labels:
            return escape(str(checkpoint.labels[output]))
        return token_label(vocabulary.token_bytes(output))

    return Trace(
        tokens=tokens,
        labels=[token_label(vocabulary.token_bytes(token)) for token in tokens],
        attention=attention.numpy(),
        hidden_states=states.numpy(),
        next_tokens=list(map(Candidate, next_ids, map(name, next_ids), next_shares)),
        lens=Lens(lens_ids.numpy(), [list(map(name, row)) for row in lens_ids.tolist()], lens_shares.numpy()),
        predicts="label" if config.n_labels else "next token",
    )


def _checkpoint(model: object, n_heads: int | None, tokenizer: Source | Tokenizer | None) -> Checkpoint:
    if isinstance(model, nn.Module):
        return checkpoint_of(model, tokenizer)
    if isinstance(model, str | os.PathLike):
        return open_checkpoint(model, n_heads=n_heads, tokenizer=tokenizer)
    if isinstance(checkpoint := getattr(model, "checkpoint", None), Checkpoint):
        return use_tokenizer(replace(checkpoint), tokenizer)
    raise ArgumentError(f"model must be a GPTModel or a source such as '124M', not {type(model).__name__}")
