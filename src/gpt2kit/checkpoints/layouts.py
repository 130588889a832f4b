"""What other programs call each of GPTModel's weights, and which way round they keep it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

QKV = ("att.W_query", "att.W_key", "att.W_value")


class Place(NamedTuple):
    """Where one of GPTModel's weights lies among another program's."""

    name: str
    third: int | None = None  # query, key and value may be the thirds of one tensor
    is_block_matrix: bool = False  # these are [in, out] in TensorFlow and transformers, [out, in] elsewhere


@dataclass(frozen=True)
class Layout:
    """One program's names for the weights."""

    block: str  # the prefix of a block's names, before its number
    layers: Mapping[str, str]  # from GPTModel's name for a layer
    norm_leaves: tuple[str, str] = ("weight", "bias")

    def place(self, name: str) -> Place:
        """Where this layout keeps the weight that GPTModel calls `name`."""
        layer, _, leaf = name.rpartition(".")
        leaf = {"scale": self.norm_leaves[0], "shift": self.norm_leaves[1]}.get(leaf, leaf)
        if not layer.startswith("trf_blocks."):
            return Place(f"{self.layers[layer]}.{leaf}")
        _, number, layer = layer.split(".", 2)
        is_fused = layer in QKV and self.layers[QKV[0]] == self.layers[QKV[1]]
        third = QKV.index(layer) if is_fused else None
        return Place(f"{self.block}.{number}.{self.layers[layer]}.{leaf}", third, name.endswith(".weight"))

    def name(self, name: str) -> str:
        """This layout's name for the weight that GPTModel calls `name`."""
        return self.place(name).name

    def count_blocks(self, names: Collection[str]) -> int:
        """How many transformer blocks a file with these tensor names has."""
        pattern = re.compile(rf"{self.block}\.(\d+)\.")
        return len({found[1] for name in names if (found := pattern.match(name))})


# GPTModel's name for a layer, then the course's, OpenAI's (which transformers and nanoGPT kept) and GGUF's
_LAYERS = (
    ("tok_emb", "token_embedding", "wte", "token_embd"),
    ("pos_emb", "position_embedding", "wpe", "position_embd"),
    ("norm1", "norm1", "ln_1", "attn_norm"),
    ("att.W_query", "attention.W_query", "attn.c_attn", "attn_qkv"),
    ("att.W_key", "attention.W_key", "attn.c_attn", "attn_qkv"),
    ("att.W_value", "attention.W_value", "attn.c_attn", "attn_qkv"),
    ("att.out_proj", "attention.out", "attn.c_proj", "attn_output"),
    ("norm2", "norm2", "ln_2", "ffn_norm"),
    ("ff.layers.0", "feedforward.0", "mlp.c_fc", "ffn_up"),
    ("ff.layers.2", "feedforward.2", "mlp.c_proj", "ffn_down"),
    ("final_norm", "final_norm", "ln_f", "output_norm"),
    ("out_head", "out", "lm_head", "output"),
)
BOOK = Layout("trf_blocks", {names[0]: names[0] for names in _LAYERS}, ("scale", "shift"))
COURSE = Layout("transformer_blocks", {names[0]: names[1] for names in _LAYERS}, ("scale", "shift"))
OPENAI = Layout("h", {names[0]: names[2] for names in _LAYERS})
GGUF = Layout("blk", {names[0]: names[3] for names in _LAYERS})

# What comes before the first block's name: the attribute under which a user's class keeps the model.
_PREFIX = re.compile(r"(.*?\.)??(?:transformer\.)?(?:h|trf_blocks|transformer_blocks)\.0\.")
_WRAPPERS = re.compile(r"^((module|model|transformer|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
# Stored causal masks, and heads that other libraries train beside the language model's.
_NOT_WEIGHTS = re.compile(r"mask$|\.attn\.(masked_)?bias$|^(multiple_choice_head|v_head)\.")
# Students' classes may use torch's LayerNorm, or our attention inside the course's blocks.
# DialoGPT's files have the head one level down.
_VARIANTS = {
    r"(final_norm|\.norm[12])\.weight$": r"\1.scale",
    r"(final_norm|\.norm[12])\.bias$": r"\1.shift",
    r"\.attention\.out_proj\.": ".attention.out.",
    r"^lm_head\.decoder\.": "lm_head.",
}


def bare_name(name: str) -> str | None:
    """Without what torch.compile, DDP and wrapping classes add; None for a tensor that plays no part."""
    name = _WRAPPERS.sub("", name)
    for pattern, replacement in _VARIANTS.items():
        name = re.sub(pattern, replacement, name)
    return None if _NOT_WEIGHTS.search(name) else name


def bare_names(names: Collection[str]) -> dict[str, str]:
    """Each name that is a weight's, with its `bare_name` once any one wrapper's prefix is taken off."""
    prefix = next((found[1] or "" for found in map(_PREFIX.match, names) if found), "")
    bare = {name: bare_name(name.removeprefix(prefix)) for name in names}
    return {name: found for name, found in bare.items() if found}


def find_layout(names: Collection[str]) -> Layout | None:
    """The layout that most of the blocks' names follow, if they follow any."""

    def matches(layout: Layout) -> int:
        first_block = (f"{layout.block}.0.{layer}." for layer in layout.layers.values())
        return sum(any(name.startswith(prefix) for name in names) for prefix in first_block)

    best = max((OPENAI, BOOK, COURSE), key=matches)
    return best if matches(best) else None
