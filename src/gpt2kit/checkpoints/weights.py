"""From another program's tensors to GPTModel's, and back: their names, and which way round they lie."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpt2kit.checkpoints.tensors import Floats, InMemory, LazyTensors, Shape, StoredTensor, are_equal
from gpt2kit.config import GPTConfig
from gpt2kit.errors import CheckpointError

QKV = ("att.W_query", "att.W_key", "att.W_value")


class Place(NamedTuple):
    """Where one of GPTModel's weights lies among another program's."""

    name: str
    third: int | None = None  # query, key and value may be the thirds of one tensor
    is_block_matrix: bool = False  # these are [in, out] in TensorFlow and transformers, [out, in] elsewhere

    def shape(self, own: Shape, in_by_out: bool) -> Shape:
        """The shape of the tensor here, for a weight that has the shape `own` in GPTModel."""
        whole = own if self.third is None else (3 * own[0], *own[1:])
        return whole[::-1] if in_by_out and self.is_block_matrix else whole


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


# GPTModel's name for a layer, then the course's, OpenAI's (which transformers and nanoGPT kept), GGUF's, and
# that of the model in Karpathy's lecture "Let's build GPT"
_LAYERS = (
    ("tok_emb", "token_embedding", "wte", "token_embd", "token_embedding_table"),
    ("pos_emb", "position_embedding", "wpe", "position_embd", "position_embedding_table"),
    ("norm1", "norm1", "ln_1", "attn_norm", "ln1"),
    ("att.W_query", "attention.W_query", "attn.c_attn", "attn_qkv", "sa.query"),
    ("att.W_key", "attention.W_key", "attn.c_attn", "attn_qkv", "sa.key"),
    ("att.W_value", "attention.W_value", "attn.c_attn", "attn_qkv", "sa.value"),
    ("att.out_proj", "attention.out", "attn.c_proj", "attn_output", "sa.proj"),
    ("norm2", "norm2", "ln_2", "ffn_norm", "ln2"),
    ("ff.layers.0", "feedforward.0", "mlp.c_fc", "ffn_up", "ffwd.net.0"),
    ("ff.layers.2", "feedforward.2", "mlp.c_proj", "ffn_down", "ffwd.net.2"),
    ("final_norm", "final_norm", "ln_f", "output_norm", "ln_f"),
    ("out_head", "out", "lm_head", "output", "lm_head"),
)
BOOK = Layout("trf_blocks", {names[0]: names[0] for names in _LAYERS}, ("scale", "shift"))
COURSE = Layout("transformer_blocks", {names[0]: names[1] for names in _LAYERS}, ("scale", "shift"))
OPENAI = Layout("h", {names[0]: names[2] for names in _LAYERS})
GGUF = Layout("blk", {names[0]: names[3] for names in _LAYERS})
LECTURE = Layout("blocks", {names[0]: names[4] for names in _LAYERS})
# The book's GPTModelFast has one layer for query, key and value.
BOOK_FAST = replace(BOOK, layers={**BOOK.layers, **dict.fromkeys(QKV, "att.qkv"), "att.out_proj": "att.proj"})

# What comes before the first block's name: the attribute under which a user's class keeps the model.
_PREFIX = re.compile(r"(.*?\.)??(?:transformer\.)?(?:h|(?:trf_|transformer_)?blocks)\.0\.")
_WRAPPERS = re.compile(r"^((module|model|transformer|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
# Stored causal masks, and heads that other libraries train beside the language model's.
_NOT_WEIGHTS = re.compile(r"(mask|\.tril)$|\.attn\.(masked_)?bias$|^(multiple_choice_head|v_head)\.")
_ONE_HEAD = re.compile(r"\.heads\.(\d+)(?=\.)")  # in a model that has a module for each attention head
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

    best = max((OPENAI, BOOK, COURSE, BOOK_FAST, LECTURE), key=matches)
    return best if matches(best) else None


class Weights:
    """One model's stored tensors, in any known layout.

    Args:
        stored: The tensors, under the names that their file or module gives them.
        origin: What to call them in errors.
        may_be_tied: Whether an output head that is stored alone also serves as the token embedding.
    """

    def __init__(self, stored: Mapping[str, StoredTensor], origin: object, may_be_tied: bool = True) -> None:
        self.origin = origin
        self.stored: dict[str, StoredTensor] = {}
        for name, bare in bare_names(stored).items():
            if self.stored.setdefault(bare, stored[name]) is not stored[name]:
                raise CheckpointError(f"{origin} holds {bare} twice: save one model to a file")
        self.n_heads = self._join_heads()
        layout = find_layout(self.stored)
        if layout is None:
            found = f"its first tensor is {next(iter(stored))!r}" if stored else "it holds no tensors"
            raise CheckpointError(f"{origin} is not a GPT-2 model in a layout that gpt2kit knows: {found}")
        self.layout = layout
        self._embedding = layout.name("tok_emb.weight")
        self._head = layout.name("out_head.weight")
        self.has_transformers_classifier = "score.weight" in self.stored  # its name for a classifier's head
        if self.has_transformers_classifier:
            self.stored[self._head] = self.stored.pop("score.weight")
        elif may_be_tied and layout is OPENAI and self._head in self.stored:
            # Of a tensor's two names, safetensors keeps either.
            self.stored.setdefault(self._embedding, self.stored[self._head])
        # Square matrices cannot show which way round they are, so the fused one decides for all.
        query = layout.place("trf_blocks.0.att.W_query.weight")
        rows, columns = self._matrix_shape(query.name)
        self.is_in_by_out = query.third is not None and columns > rows

    def _join_heads(self) -> int | None:
        """Where each attention head has its own weights, stack them in order, and return the head count."""
        heads: dict[str, dict[int, StoredTensor]] = {}
        for name in list(self.stored):
            if head := _ONE_HEAD.search(name):
                heads.setdefault(_ONE_HEAD.sub("", name), {})[int(head[1])] = self.stored.pop(name)
        for name, parts in heads.items():
            if len({part.shape for part in parts.values()}) > 1:
                raise CheckpointError(
                    f"{self.origin} has heads of several sizes in {name}, which GPT-2 lacks"
                )
            self.stored[name] = InMemory(np.concatenate([parts[number].read() for number in sorted(parts)]))
        return max(map(len, heads.values()), default=None)

    @property
    def vocab_size(self) -> int:
        """The rows of the token embedding."""
        return self._matrix_shape(self._embedding)[0]

    def has(self, name: str) -> bool:
        """Whether the weight that GPTModel calls `name` is stored."""
        return self.layout.name(name) in self.stored

    def infer_config(self, n_heads: int = 1, **settings: Any) -> GPTConfig:
        """The config that the tensors' shapes imply. They show neither `n_heads` nor the other `settings`."""
        vocab_size, width = self._matrix_shape(self._embedding)
        rows, columns = self._matrix_shape(self.layout.name("trf_blocks.0.ff.layers.0.weight"))
        inner = columns if self.is_in_by_out else rows
        n_layers = self.layout.count_blocks(self.stored)
        biases = (f"trf_blocks.{i}.{layer}.bias" for i in range(n_layers) for layer in QKV)
        return GPTConfig(
            vocab_size=vocab_size,
            context_length=self._matrix_shape(self.layout.name("pos_emb.weight"))[0],
            emb_dim=width,
            n_heads=n_heads,
            n_layers=n_layers,
            qkv_bias=any(map(self.has, biases)),
            ff_dim=None if inner == 4 * width else inner,
            **settings,
        )

    def assemble(self, config: GPTConfig, optional_biases: bool = False) -> tuple[GPTConfig, LazyTensors]:
        """Check every name and shape against `config`. With `optional_biases`, a missing bias is zeros.

        Returns:
            `config`, changed to describe the stored output head, and the tensors under GPTModel's names.
        """
        if config.n_layers > len(self.stored):
            raise CheckpointError(f"{self.origin} holds too few tensors for {config.n_layers} layers")
        stored = dict(self.stored)
        config = self._identify_head(config, stored)
        readers: dict[str, Callable[[], Floats]] = {}
        unused = set(stored)
        fused = {name: _Fused(tensor) for name, tensor in stored.items()}
        for name, shape in config.tensor_shapes().items():
            place = self.layout.place(name)
            if optional_biases and name.endswith((".bias", ".shift")) and place.name not in stored:
                readers[name] = InMemory(np.zeros(shape, np.float32)).read
                continue
            self._check_shape(place.name, place.shape(shape, self.is_in_by_out))
            transposed = place.is_block_matrix and self.is_in_by_out
            if place.third is None:
                readers[name] = partial(_read, stored[place.name], transposed)
            else:
                readers[name] = partial(fused[place.name].read_third, place.third, transposed)
            unused.discard(place.name)
        if unused:
            raise CheckpointError(
                f"{self.origin} holds {min(unused)}, which is not a weight of this GPT-2: "
                "check that the settings are this model's, and merge any adapters into its weights"
            )
        return config, LazyTensors(readers, config.tensor_shapes())

    def _identify_head(self, config: GPTConfig, stored: dict[str, StoredTensor]) -> GPTConfig:
        """Find whether the head is tied, separate or a classifier's. A tied one is taken out of `stored`."""
        if self._head not in stored:
            return config
        rows, _ = self._matrix_shape(self._head)
        if self.has("out_head.bias"):
            self._fold_head_bias(stored)
        if self._embedding in stored and are_equal(stored[self._head], stored[self._embedding]):
            del stored[self._head]
            return replace(config, tie_head=True, n_labels=0)
        is_classifier = config.n_labels or rows != config.vocab_size
        return replace(config, tie_head=False, n_labels=rows if is_classifier else 0)

    def _fold_head_bias(self, stored: dict[str, StoredTensor]) -> None:
        """GPT-2's output head has no bias. Move this one into the final norm, so that no logit changes."""
        scale, shift, bias = map(self.layout.name, ("final_norm.scale", "final_norm.shift", "out_head.bias"))
        rows, width = stored[self._head].shape
        for name, length in ((scale, width), (shift, width), (bias, rows)):
            self._check_shape(name, (length,))
        if not (amounts := stored.pop(bias).read()).any():
            return
        head = stored[self._head].read()
        # With few outputs, as a classifier has, some change to the norm's shift adds just these amounts.
        if rows <= width and np.isfinite(head).all():
            change = np.linalg.lstsq(head.astype(np.float64), amounts, rcond=1e-4)[0]
            if np.allclose(head @ change, amounts, atol=1e-6):
                stored[shift] = InMemory(stored[shift].read() + change)
                return
        # Otherwise the head takes over the norm's scale and shift, and the norm gives `x + 1`. A normalised
        # `x` has mean 0, so each row's mean is free to carry a constant: `row @ (x + 1)` adds its sum.
        scaled = head * stored[scale].read()
        constants = head @ stored[shift].read() + amounts
        stored[self._head] = InMemory(scaled + (constants / width - scaled.mean(1))[:, None])
        stored[scale] = stored[shift] = InMemory(np.ones(width, np.float32))

    def _check_shape(self, name: str, expected: Shape) -> None:
        if (found := self._shape(name)) != expected:
            raise CheckpointError(
                f"{self.origin}: {name} has shape {list(found)} where the model needs "
                f"{list(expected)}: check that the settings and the weights are of the same model"
            )

    def _matrix_shape(self, name: str) -> Shape:
        if len(shape := self._shape(name)) != 2 or 0 in shape:
            raise CheckpointError(f"{self.origin}: {name} has shape {list(shape)}, which is not a matrix")
        return shape

    def _shape(self, name: str) -> Shape:
        if name not in self.stored:
            raise CheckpointError(f"{self.origin} lacks the weight {name}: save or download the whole model")
        return self.stored[name].shape


def _read(tensor: StoredTensor, transposed: bool) -> Floats:
    return tensor.read().T if transposed else tensor.read()


class _Fused:
    """Query, key and value in one tensor, which is read once for the three of them."""

    def __init__(self, tensor: StoredTensor) -> None:
        self.tensor = tensor
        self.waiting: dict[int, Floats] = {}

    def read_third(self, third: int, transposed: bool) -> Floats:
        if (part := self.waiting.pop(third, None)) is not None:
            return part
        thirds = np.split(_read(self.tensor, transposed), 3)
        self.waiting = {i: thirds[i] for i in range(third + 1, 3)}
        return thirds[third]


def export(config: GPTConfig, tensors: Mapping[str, Floats], layout: Layout, in_by_out: bool) -> LazyTensors:
    """GPTModel's `tensors` under `layout`'s names, with the blocks' matrices transposed if `in_by_out`.

    Query, key and value always have biases, zero if need be.
    """
    shapes = replace(config, qkv_bias=True).tensor_shapes()

    def join(names: list[str], transposed: bool) -> Floats:
        arrays = [tensors[name] if name in tensors else np.zeros(shapes[name], np.float32) for name in names]
        whole = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        return np.ascontiguousarray(whole.T if transposed else whole)

    exported = LazyTensors({}, {})
    parts: dict[str, list[str]] = {}
    for name in shapes:
        parts.setdefault(layout.name(name), []).append(name)
    for names in parts.values():
        place = layout.place(names[0])
        exported.readers[place.name] = partial(join, names, in_by_out and place.is_block_matrix)
        exported.shapes[place.name] = place.shape(shapes[names[0]], in_by_out)
    return exported
