"""Look inside the model: attention, the residual stream, and the prediction forming."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gpt2kit.checking.tracing import evaluating
from gpt2kit.checkpoints import Checkpoint, LoadOptions, Source
from gpt2kit.classifier import Classifier, classifier_tokens, label_scores
from gpt2kit.config import GPTConfig
from gpt2kit.data.token_ids import TokenIds, as_token_ids, is_empty_ids, is_token_ids
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.inspection.trace import Candidate, Followed, Lens, Trace
from gpt2kit.language_model import LanguageModel
from gpt2kit.loading import open_model
from gpt2kit.model import Attend, GPTModel, MultiHeadAttention
from gpt2kit.modules import build_model, read_module
from gpt2kit.options import takes
from gpt2kit.system.resources import require_memory
from gpt2kit.system.terminal import escape, token_label

__all__ = ["Candidate", "Followed", "LastPositions", "Lens", "Trace", "inspect", "inspect_last"]

_LENS_ROWS_AT_ONCE = 256  # so that the logits of a long text's every layer are never all held


class LastPositions(NamedTuple):
    """The attention and the logit lens at a text's last few tokens."""

    attention: NDArray[np.float32]  # [layer, head, position, tokens]
    lens_tokens: NDArray[np.int64]  # [layer + 1, position]: the likeliest next token
    lens_probabilities: NDArray[np.float32]  # [layer + 1, position]


@takes(LoadOptions)
def inspect(
    model: nn.Module | Source | LanguageModel | Classifier,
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
    followed_ids = outputs.find_all(follow)

    module = module or build_model(checkpoint, copy=False)
    with evaluating(module):
        with recording(module, tokens, kept=len(tokens)) as record:
            logits = module(record.batch)[0].float().cpu()
        hidden_states = torch.stack(record.hidden_states)
        lens, followed = _read_lens(module, hidden_states, outputs, followed_ids)
    best = outputs.probabilities(logits[-1])[: outputs.count].topk(min(top, outputs.count))
    best_ids = best.indices.tolist()
    n_heads = record.attention.shape[1]

    return Trace(
        tokens=tokens,
        labels=list(map(outputs.token_label, tokens)),
        attention=record.attention.numpy(),
        hidden_states=hidden_states.numpy(),
        head_outputs=torch.stack(record.head_outputs).unflatten(-1, (n_heads, -1)).transpose(1, 2).numpy(),
        mlp_activations=torch.stack(record.mlp_activations).numpy(),
        logits=logits.numpy(),
        next_tokens=list(map(Candidate, best_ids, map(outputs.label, best_ids), best.values.tolist())),
        lens=lens,
        followed=followed,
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
        with recording(model, tokens, kept=min(count, len(tokens))) as record:
            model.trf_blocks(model.embed(record.batch))
        layers = _lens_logits(model, torch.stack(record.hidden_states))
        probabilities, best_ids = _stacked(logits.softmax(-1)[:, :vocab_size].max(-1) for logits in layers)
    return LastPositions(record.attention.numpy(), best_ids, probabilities)


def _open(model: Any, options: LoadOptions) -> tuple[Checkpoint, GPTModel | None]:
    """The model's checkpoint, and the user's own `GPTModel` if that is what must run."""
    if isinstance(model, GPTModel) and len(model.attention_layers) == len(model.trf_blocks):
        return read_module(model, **options), model
    if isinstance(model, LanguageModel | Classifier):
        model.engine.guard()
        return open_model(model.checkpoint, **options), getattr(model.engine.backend, "module", None)
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise ArgumentError(
            f"model must be a GPTModel or a source such as '124M', not {type(model).__name__}"
        )
    return open_model(model, **options), None


def _encode(text: str, checkpoint: Checkpoint) -> list[int]:
    """As the model is used: a prompt for a language model, and a whole text for a classifier."""
    if not text:
        return []
    if checkpoint.config.n_labels:
        return classifier_tokens(checkpoint, text)
    return checkpoint.tokenizer.encode_prompt(text)


def _checked_tokens(token_ids: Any, config: GPTConfig, max_tokens: int | None = None) -> list[int]:
    if isinstance(token_ids, Tensor | np.ndarray) and token_ids.ndim == 2 and len(token_ids) == 1:
        token_ids = token_ids[0]  # as text_to_token_ids gives them
    if is_empty_ids(token_ids):
        raise ArgumentError("the text is empty: give at least one token to inspect")
    if not is_token_ids(token_ids):
        raise ArgumentError(f"text must be a string or one text's token ids, not {type(token_ids).__name__}")
    token_ids = token_ids[:max_tokens]
    if len(token_ids) > config.context_length:
        raise ArgumentError(
            f"the text has {len(token_ids):,} tokens and the model's window holds {config.context_length:,}: "
            "inspect a shorter text, or only its start with max_tokens (--max-tokens)"
        )
    return as_token_ids(token_ids, config.vocab_size).tolist()


@dataclass
class Recording:
    """For the last tokens of one text, in float32 on the CPU. Each list has a tensor per block."""

    batch: Tensor  # [1, tokens]: all the text's ids, on the model's device
    attention: Tensor  # [layer, head, kept, tokens]
    hidden_states: list[Tensor] = field(default_factory=list)  # [kept, width]; the embeddings come first
    head_outputs: list[Tensor] = field(default_factory=list)  # [kept, heads * head_dim]
    mlp_activations: list[Tensor] = field(default_factory=list)  # [kept, 4 * width]


@contextmanager
def recording(model: GPTModel, tokens: list[int], kept: int) -> Iterator[Recording]:
    """Run the model once inside this `with`, on the recording's `batch`.

    These hooks run after the user's own, so they see what those have changed.
    """
    layers, length = model.attention_layers, len(tokens)
    shape = (len(layers), layers[0].num_heads, kept, length)
    require_memory(4 * math.prod(shape), f"the attention of {length:,} tokens", "use a shorter text")
    batch = torch.tensor([tokens], device=model.tok_emb.weight.device)
    record = Recording(batch, torch.empty(shape, dtype=torch.float32, device="cpu"))
    attended: list[MultiHeadAttention] = []

    def attend(layer: MultiHeadAttention, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        record.attention[layers.index(layer)] = _attention_weights(layer.attend, queries, keys, kept)
        attended.append(layer)
        return layer.attend(queries, keys, values)

    def keep(tensors: list[Tensor], _: nn.Module, inputs: Any, output: Tensor | None = None) -> None:
        """As a forward hook it keeps the layer's output, and as a pre-hook its input."""
        tensor = inputs[0] if output is None else output
        tensors.append(tensor[0, -kept:].to("cpu", torch.float32, copy=True))

    with ExitStack() as stack:
        stack.enter_context(model.override_attention(partial(attend, layer) for layer in layers))
        stack.enter_context(
            model.trf_blocks[0].register_forward_pre_hook(partial(keep, record.hidden_states))
        )
        for block, layer in zip(model.trf_blocks, layers, strict=True):
            mlp_down = block.get_submodule("ff.layers.2")
            stack.enter_context(layer.out_proj.register_forward_pre_hook(partial(keep, record.head_outputs)))
            stack.enter_context(mlp_down.register_forward_pre_hook(partial(keep, record.mlp_activations)))
            stack.enter_context(block.register_forward_hook(partial(keep, record.hidden_states)))
        yield record
    if attended != layers or not len(record.head_outputs) == len(record.mlp_activations) == len(layers):
        raise ArgumentError(
            f"{type(model).__name__} does not run each block's attend, out_proj and feed-forward once, "
            "so it cannot be traced: record it with hooks of your own"
        )


def _attention_weights(attend: Attend, queries: Tensor, keys: Tensor, kept: int) -> Tensor:
    """[head, kept, tokens]: the weights that fused attention uses but never writes out."""
    if getattr(attend, "__func__", None) is not MultiHeadAttention.attend:
        return _measured_weights(attend, queries, keys)[:, -kept:]
    _, _, length, head_dim = keys.shape
    scores = queries[0, :, -kept:].float() @ keys[0].float().mT / math.sqrt(head_dim)
    future = torch.ones_like(scores[0], dtype=torch.bool).triu(length - kept + 1)
    return scores.masked_fill_(future, -math.inf).softmax(-1)


def _measured_weights(attend: Attend, queries: Tensor, keys: Tensor) -> Tensor:
    """The weights of a user's own `attend`. Given one-hot values, it gathers the weights themselves."""
    _, _, length, head_dim = keys.shape
    one_hot = torch.eye(length, head_dim * math.ceil(length / head_dim)).to(keys)
    constant = attend(queries, keys, torch.zeros_like(keys))  # what it gives whatever the values are
    parts = [
        attend(queries, keys, part.expand_as(keys).clone()) - constant for part in one_hot.split(head_dim, 1)
    ]
    return torch.cat(parts, -1)[0, :, :, :length]


def _lens_logits(model: GPTModel, hidden_states: Tensor) -> Iterator[Tensor]:
    """The logit lens: send hidden states [layer + 1, token, width] through the final norm and the head.

    Yields each layer's logits in turn, as [token, output].
    """
    for states in hidden_states.split(max(1, _LENS_ROWS_AT_ONCE // hidden_states.shape[1])):
        yield from model.out_head(model.final_norm(states.to(model.tok_emb.weight))).float()


def _read_lens(
    model: GPTModel, hidden_states: Tensor, outputs: "Outputs", followed: list[int]
) -> tuple[Lens, list[Followed]]:
    """The likeliest output at each layer and token, and how the followed ones stand there."""
    layers = []
    for logits in _lens_logits(model, hidden_states):
        probabilities = outputs.probabilities(logits)[:, : outputs.count]
        logits = logits[:, : outputs.count]  # unlike probabilities, these do not round to a tie at 0
        ranks = torch.empty((len(logits), len(followed)), dtype=torch.long)
        for column, token in enumerate(followed):
            ranks[:, column] = 1 + (logits > logits[:, token, None]).sum(-1)
        layers.append((*probabilities.max(-1), probabilities[:, followed], ranks))
    highest, best_ids, followed_probabilities, followed_ranks = _stacked(layers)
    lens = Lens(best_ids, [list(map(outputs.label, row)) for row in best_ids.tolist()], highest)
    return lens, [
        Followed(token, outputs.label(token), followed_probabilities[..., i], followed_ranks[..., i])
        for i, token in enumerate(followed)
    ]


def _stacked(layers: Iterable[Sequence[Tensor]]) -> list[NDArray]:
    """From a few tensors for each layer to as many arrays, whose first axis is the layer."""
    return [torch.stack(tensors).cpu().numpy() for tensors in zip(*layers, strict=True)]


class Outputs:
    """Names a model's outputs, and finds one by its name. With no tokenizer, a token goes by its id."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.n_tokens = checkpoint.config.vocab_size
        if checkpoint.has_tokenizer:  # ids past the tokenizer's only pad the model's table
            self.n_tokens = min(self.n_tokens, checkpoint.tokenizer.vocab_size)
        self.count = checkpoint.config.n_labels or self.n_tokens

    def probabilities(self, logits: Tensor) -> Tensor:
        """A softmax over the last axis; for a classifier, the scores that `gpt2kit classify` gives."""
        if self.checkpoint.config.n_labels:
            return torch.from_numpy(label_scores(logits.cpu().numpy(), self.checkpoint)).to(logits)
        return logits.softmax(-1)

    def token_label(self, token: int) -> str:
        """A token as people read it."""
        if self.checkpoint.has_tokenizer and token < self.n_tokens:
            return token_label(self.checkpoint.tokenizer.token_bytes(token))
        return f"[{token}]"

    def label(self, output: int) -> str:
        """An output as people read it."""
        if self.checkpoint.config.n_labels:
            return escape(self.checkpoint.labels[output])
        return self.token_label(output)

    def find_all(self, wanted: Any) -> list[int]:
        """`find` for one output, or for each in a list, array or tensor."""
        wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
        return list(map(self.find, wanted if isinstance(wanted, list | tuple | range) else [wanted]))

    def find(self, wanted: str | int) -> int:
        """The output that a user named, by its text or its number."""
        if not isinstance(wanted, str):
            check_integer("a token to follow", wanted, 0, self.count - 1)
            return int(wanted)
        if labels := self.checkpoint.labels:
            if wanted not in labels:
                raise ArgumentError(
                    f"{wanted!r} is not a label: follow one of {', '.join(map(escape, labels))}"
                )
            return labels.index(wanted)
        tokens = self.checkpoint.tokenizer.encode(wanted, continues=True)
        if len(tokens) != 1:
            spelled = " ".join(map(self.token_label, tokens))
            raise ArgumentError(
                f"{wanted!r} is {len(tokens)} tokens ({spelled}): follow one. Most words start with a space"
            )
        return self.find(tokens[0])
