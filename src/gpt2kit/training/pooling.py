"""A new classifier's starting point: its last attention layer averages the text.

A label is read at the last token, where a language model thinks mostly of the next word. The average
of all the tokens tells far more about the text, and it can be had from ordinary GPT-2 weights.
"""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from gpt2kit.model import GPTModel, TransformerBlock
from gpt2kit.training.examples import Example
from gpt2kit.training.objective import Objective
from gpt2kit.training.sequence_packing import pack_examples

_SAMPLE_TEXTS = 64
_SAMPLE_TOKENS = 64
_KEY_SHARE = 0.05  # of the keys' weights: enough for the queries to have a gradient


@torch.no_grad()
def start_from_average(model: GPTModel, examples: Sequence[Example], dtype: torch.dtype) -> None:
    """Make the last attention layer average a text, scaled to unit variance over some of the examples."""
    texts = _inputs_of_last_block(model, examples, dtype)
    averages = torch.stack([F.layer_norm(rows, rows.shape[1:]).mean(0) for rows in texts])
    variance = averages.var(0, correction=0)
    spread = (variance + variance.mean() / 100 + 1e-4).sqrt()  # few texts may happen to agree

    block = cast(TransformerBlock, model.trf_blocks[-1])
    attention = block.att
    identity = torch.eye(len(spread), device=spread.device)
    block.norm1.scale.copy_(1 / spread)
    block.norm1.shift.copy_(-averages.mean(0) / spread)
    attention.W_query.weight.zero_()  # so every token gets the same attention
    attention.W_key.weight.mul_(_KEY_SHARE)
    attention.W_value.weight.copy_(identity)
    input_size = torch.cat(texts).std(1).median()  # the layer's output gets the same
    attention.out_proj.weight.copy_(identity * input_size)
    for layer in (attention.W_query, attention.W_key, attention.W_value, attention.out_proj):
        if layer.bias is not None:
            layer.bias.zero_()
    model.final_norm.scale.fill_(1)
    model.final_norm.shift.zero_()


def _inputs_of_last_block(model: GPTModel, examples: Sequence[Example], dtype: torch.dtype) -> list[Tensor]:
    """[tokens, emb_dim] for each of some texts, from all over a table that may be sorted by label."""
    chosen = examples[:: math.ceil(len(examples) / _SAMPLE_TEXTS)]
    sample = [Example(tokens[:_SAMPLE_TOKENS], label) for tokens, label in chosen]
    lengths = [len(example.tokens) for example in sample]
    batch = pack_examples(sample, model.tok_emb.weight.device)
    rows = Objective(model, dtype).eval().hidden_states(batch, model.config.n_layers - 1)
    return list(rows[: sum(lengths)].float().split(lengths))
