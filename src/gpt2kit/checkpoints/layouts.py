"""What other programs call each of GPTModel's weights, and which way round they keep it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

_QKV = ("att.W_query", "att.W_key", "att.W_value")
_IN_BLOCK = ("norm1", *_QKV, "att.out_proj", "norm2", "ff.layers.0", "ff.layers.2")
_OUTSIDE = ("tok_emb", "pos_emb", "final_norm", "out_head")


class Place(NamedTuple):
    """Where one of GPTModel's weights lies among another program's."""

    name: str
    third: int | None = None  # query, key and value may be the thirds of one tensor
    is_block_matrix: bool = False  # these are [in, out] in TensorFlow and transformers, [out, in] elsewhere


@dataclass(frozen=True)
class Layout:
    block: str  # the prefix of a block's names, before its number
    layers: Mapping[str, str]  # from GPTModel's name for a layer
    norm_leaves: tuple[str, str] = ("weight", "bias")

    def place(self, name: str) -> Place:
        layer, _, leaf = name.rpartition(".")
        leaf = {"scale": self.norm_leaves[0], "shift": self.norm_leaves[1]}.get(leaf, leaf)
        if layer in _OUTSIDE:
            return Place(f"{self.layers[layer]}.{leaf}")
        _, number, layer = layer.split(".", 2)
        is_fused = layer in _QKV and self.layers[_QKV[0]] == self.layers[_QKV[1]]
        return Place(
            f"{self.block}.{number}.{self.layers[layer]}.{leaf}",
            _QKV.index(layer) if is_fused else None,
            name.endswith(".weight"),
        )

    def name(self, name: str) -> str:
        return self.place(name).name

    def count_blocks(self, names: Collection[str]) -> int:
        pattern = re.compile(rf"{self.block}\.(\d+)\.")
        return len({found[1] for name in names if (found := pattern.match(name))})


def _layers(outside: str, in_block: str) -> dict[str, str]:
    return dict(zip(_OUTSIDE + _IN_BLOCK, f"{outside} {in_block}".split(), strict=True))


BOOK = Layout("trf_blocks", {layer: layer for layer in _OUTSIDE + _IN_BLOCK}, ("scale", "shift"))
COURSE = Layout(
    "transformer_blocks",
    _layers(
        "token_embedding position_embedding final_norm out",
        "norm1 attention.W_query attention.W_key attention.W_value attention.out"
        " norm2 feedforward.0 feedforward.2",
    ),
    ("scale", "shift"),
)
# OpenAI's names, which transformers and nanoGPT kept.
OPENAI = Layout(
    "h",
    _layers(
        "wte wpe ln_f lm_head",
        "ln_1 attn.c_attn attn.c_attn attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj",
    ),
)
GGUF = Layout(
    "blk",
    _layers(
        "token_embd position_embd output_norm output",
        "attn_norm attn_qkv attn_qkv attn_qkv attn_output ffn_norm ffn_up ffn_down",
    ),
)

_WRAPPERS = re.compile(r"^((module|model|transformer|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
# Stored causal masks, and heads that other libraries train beside the language model's.
_NOT_WEIGHTS = re.compile(r"mask$|\.attn\.(masked_)?bias$|^(multiple_choice_head|v_head)\.")
# Students' classes may use torch's LayerNorm, or our attention inside the course's blocks.
_VARIANTS = {
    r"(final_norm|\.norm[12])\.weight$": r"\1.scale",
    r"(final_norm|\.norm[12])\.bias$": r"\1.shift",
    r"\.attention\.out_proj\.": ".attention.out.",
}


def bare_name(name: str) -> str | None:
    """Without what torch.compile, DDP and wrapping classes add; None for a tensor that plays no part."""
    name = _WRAPPERS.sub("", name)
    for pattern, replacement in _VARIANTS.items():
        name = re.sub(pattern, replacement, name)
    return None if _NOT_WEIGHTS.search(name) else name


def find_layout(names: Collection[str]) -> Layout | None:
    """The layout that most of the blocks' names follow, if they follow any."""

    def matches(layout: Layout) -> int:
        first_block = (f"{layout.block}.0.{layout.layers[layer]}." for layer in _IN_BLOCK)
        return sum(any(name.startswith(prefix) for name in names) for prefix in first_block)

    best = max((OPENAI, BOOK, COURSE), key=matches)
    return best if matches(best) else None
