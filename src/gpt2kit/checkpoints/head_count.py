"""The number of attention heads, for weights whose file does not say.

No tensor's shape shows it, and with a wrong count a model still writes plausible text. So GPT-2's count is
assumed only for one of OpenAI's four shapes, and only if the weights predict a short text best with it.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from gpt2kit.checkpoints.tensors import Floats, LazyTensors
from gpt2kit.checkpoints.tokenizer_files import GPT2_VOCAB_SIZES
from gpt2kit.config import SIZES, GPTConfig
from gpt2kit.errors import ArgumentError
from gpt2kit.system.disk_cache import cached_json, digest

# "The old man walked down to the river every morning, and he sat there for an hour. When the sun came up,
# the old man walked back to his house, where he made a cup of tea and read the newspaper."
_TEXT = np.array([
    464, 1468, 582, 6807, 866, 284, 262, 7850, 790, 3329, 11, 290, 339, 3332, 612, 329,
    281, 1711, 13, 1649, 262, 4252, 1625, 510, 11, 262, 1468, 582, 6807, 736, 284, 465,
    2156, 11, 810, 339, 925, 257, 6508, 286, 8887, 290, 1100, 262, 7533, 13,
])  # fmt: skip
_MARGIN = 0.2  # nats a token, by which the right count must win
_WORST_LOSS = 7.0  # a model that does no better cannot read the text, and tells nothing
_HEAD_WIDTHS = range(32, 257)  # those that people train with


def usual_head_count(config: GPTConfig, origin: object) -> int:
    """OpenAI's count for the shape of `config`, whatever its own. Any other shape is an ArgumentError."""
    for width, n_layers, n_heads in SIZES.values():
        shape = (config.emb_dim, config.inner_dim, config.n_layers, config.context_length)
        if shape == (width, 4 * width, n_layers, 1024) and config.vocab_size in GPT2_VOCAB_SIZES:
            return n_heads
    raise _ask(origin, "its shape is not one of OpenAI's four")


def check_head_count(config: GPTConfig, tensors: LazyTensors, origin: object) -> None:
    """Raise ArgumentError unless `config.n_heads` is clearly the count that suits these weights."""
    width = config.emb_dim
    counts = [width // head_width for head_width in _HEAD_WIDTHS if width % head_width == 0]
    key = digest("head count", tensors.fingerprint)
    losses = dict(
        zip(counts, cached_json(key, lambda: losses_by_head_count(config, tensors, counts)), strict=True)
    )
    best, runner_up = sorted(counts, key=losses.__getitem__)[:2]
    is_clear = losses[best] < min(losses[runner_up] - _MARGIN, _WORST_LOSS)
    if not is_clear:
        raise _ask(origin, "its weights do not show it")
    if best != config.n_heads:
        raise _ask(origin, f"its weights work best with {best}, where OpenAI's have {config.n_heads}")


def losses_by_head_count(
    config: GPTConfig, tensors: Mapping[str, Floats], counts: Sequence[int]
) -> list[float]:
    """The loss on a short English text, in nats a token, with each of `counts` heads.

    This is GPTModel's forward pass with the counts as its batch, so that every weight is read once.
    An engine would prepare and cache all the weights anew for each count.
    """

    def norm(x: Floats, name: str) -> Floats:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config.norm_eps)
        return x * tensors[f"{name}.scale"] + tensors[f"{name}.shift"]

    def linear(x: Floats, name: str) -> Floats:
        return np.tensordot(x, tensors[f"{name}.weight"], (-1, 1)) + tensors.get(f"{name}.bias", 0)

    inputs, targets = _TEXT[:-1], _TEXT[1:]
    embedded = tensors["tok_emb.weight"][inputs] + tensors["pos_emb.weight"][: len(inputs)]
    x = np.stack([embedded] * len(counts))  # [counts, tokens, width]
    with np.errstate(all="ignore"):  # weights that are not numbers only lose
        for block in (f"trf_blocks.{i}" for i in range(config.n_layers)):
            normed = norm(x, f"{block}.norm1")
            q, k, v = (linear(normed, f"{block}.att.W_{part}") for part in ("query", "key", "value"))
            x += linear(np.stack(list(map(_attend, q, k, v, counts))), f"{block}.att.out_proj")
            hidden = linear(norm(x, f"{block}.norm2"), f"{block}.ff.layers.0")
            # A sigmoid form of GELU is near enough to each activation for this comparison.
            x += linear(hidden / (1 + np.exp(-1.702 * hidden)), f"{block}.ff.layers.2")
        # A classifier has lost its language model's head, which was the embedding.
        logits = linear(
            norm(x, "final_norm"), "tok_emb" if config.tie_head or config.n_labels else "out_head"
        )
        losses = -np.log(_softmax(logits)[:, np.arange(len(targets)), targets]).mean(-1)
    return np.nan_to_num(losses, nan=np.inf).tolist()


def _attend(queries: Floats, keys: Floats, values: Floats, n_heads: int) -> Floats:
    n_tokens, width = queries.shape
    q, k, v = (x.reshape(n_tokens, n_heads, -1).swapaxes(0, 1) for x in (queries, keys, values))
    scores = q @ k.swapaxes(1, 2) / (width // n_heads) ** 0.5  # [heads, tokens, tokens]
    weights = _softmax(np.where(np.tri(n_tokens, dtype=bool), scores, -np.inf))
    return (weights @ v).swapaxes(0, 1).reshape(n_tokens, width)


def _softmax(x: Floats) -> Floats:
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def _ask(origin: object, reason: str) -> ArgumentError:
    return ArgumentError(
        f"{origin} does not say how many attention heads it has, and {reason}: pass n_heads (--n-heads)"
    )
