"""From another program's tensors to GPTModel's, and back."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpt2kit.checkpoints.head_count import usual_head_count
from gpt2kit.checkpoints.layouts import OPENAI, QKV, Layout, Place, bare_names, find_layout
from gpt2kit.checkpoints.tensors import Floats, InMemory, LazyTensors, Shape, StoredTensor, are_equal
from gpt2kit.config import GPTConfig
from gpt2kit.errors import CheckpointError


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
        layout = find_layout(self.stored)
        if layout is None:
            found = f"its first tensor is {next(iter(stored))!r}" if stored else "it holds no tensors"
            raise CheckpointError(f"{origin} is not a GPT-2 model in a layout that gpt2kit knows: {found}")
        self.layout = layout
        self._embedding = layout.name("tok_emb.weight")
        self._head = layout.name("out_head.weight")
        if "score.weight" in self.stored:  # transformers' name for a classifier's head
            self.stored[self._head] = self.stored.pop("score.weight")
        elif may_be_tied and layout is OPENAI and self._head in self.stored:
            # Of a tensor's two names, safetensors keeps either.
            self.stored.setdefault(self._embedding, self.stored[self._head])
        # Square matrices cannot show which way round they are, so the fused one decides for all.
        query = layout.place("trf_blocks.0.att.W_query.weight")
        rows, columns = self._matrix_shape(query.name)
        self.is_in_by_out = query.third is not None and columns > rows

    @property
    def vocab_size(self) -> int:
        """The rows of the token embedding."""
        return self._matrix_shape(self._embedding)[0]

    def has(self, name: str) -> bool:
        """Whether the weight that GPTModel calls `name` is stored."""
        return self.layout.name(name) in self.stored

    def infer_config(self, n_heads: int | None, **settings: Any) -> GPTConfig:
        """The config that the tensors' shapes imply. They show neither `n_heads` nor the other `settings`.

        With no `n_heads`, one of OpenAI's shapes gets OpenAI's count, which the caller must check.
        """
        vocab_size, width = self._matrix_shape(self._embedding)
        rows, columns = self._matrix_shape(self.layout.name("trf_blocks.0.ff.layers.0.weight"))
        inner = columns if self.is_in_by_out else rows
        n_layers = self.layout.count_blocks(self.stored)
        biases = (f"trf_blocks.{i}.{layer}.bias" for i in range(n_layers) for layer in QKV)
        config = GPTConfig(
            vocab_size=vocab_size,
            context_length=self._matrix_shape(self.layout.name("pos_emb.weight"))[0],
            emb_dim=width,
            n_heads=1 if n_heads is None else n_heads,
            n_layers=n_layers,
            qkv_bias=any(map(self.has, biases)),
            ff_dim=None if inner == 4 * width else inner,
            **settings,
        )
        return replace(config, n_heads=usual_head_count(config, self.origin)) if n_heads is None else config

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
            if place.name in stored:
                transposed = place.is_block_matrix and self.is_in_by_out
                self._check_shape(place, stored[place.name].shape, shape, transposed)
                if place.third is None:
                    readers[name] = partial(_read, stored[place.name], transposed)
                else:
                    readers[name] = partial(fused[place.name].read_third, place.third, transposed)
                unused.discard(place.name)
            elif optional_biases and name.endswith((".bias", ".shift")):
                readers[name] = InMemory(np.zeros(shape, np.float32)).read
            else:
                raise self.missing(place.name)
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
        if bias := stored.pop(self.layout.name("out_head.bias"), None):
            self._fold_head_bias(bias, stored)
        if self._embedding in stored and are_equal(stored[self._head], stored[self._embedding]):
            del stored[self._head]
            return replace(config, tie_head=True, n_labels=0)
        is_classifier = config.n_labels or rows != config.vocab_size
        return replace(config, tie_head=False, n_labels=rows if is_classifier else 0)

    def _fold_head_bias(self, bias: StoredTensor, stored: dict[str, StoredTensor]) -> None:
        """The book's classifier has a bias on its head. The final norm's shift can add the same amounts."""
        name = self.layout.name("final_norm.shift")
        head = stored[self._head]
        rows, width = head.shape
        if name in stored and (bias.shape, stored[name].shape) == ((rows,), (width,)):
            if not (amounts := bias.read()).any():
                return
            if rows <= width and np.isfinite(matrix := head.read().astype(np.float64)).all():
                change = np.linalg.lstsq(matrix, amounts, rcond=1e-4)[0]
                if np.allclose(matrix @ change, amounts, atol=1e-6):
                    stored[name] = InMemory(stored[name].read() + change)
                    return
        raise CheckpointError(f"{self.origin} has a bias on its output head, which GPT-2 lacks: remove it")

    def _check_shape(self, place: Place, found: Shape, shape: Shape, transposed: bool) -> None:
        whole = shape if place.third is None else (3 * shape[0], *shape[1:])
        expected = whole[::-1] if transposed else whole
        if found != expected:
            raise CheckpointError(
                f"{self.origin}: {place.name} has shape {list(found)} where the model needs "
                f"{list(expected)}: check that the settings and the weights are of the same model"
            )

    def _matrix_shape(self, name: str) -> Shape:
        if name not in self.stored:
            raise self.missing(name)
        if len(shape := self.stored[name].shape) != 2 or 0 in shape:
            raise CheckpointError(f"{self.origin}: {name} has shape {list(shape)}, which is not a matrix")
        return shape

    def missing(self, name: str) -> CheckpointError:
        """The error for a weight that is not stored."""
        return CheckpointError(f"{self.origin} lacks the weight {name}: save or download the whole model")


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
    parts: dict[str, list[str]] = {}
    for name in shapes:
        parts.setdefault(layout.name(name), []).append(name)

    def is_transposed(names: list[str]) -> bool:
        return in_by_out and layout.place(names[0]).is_block_matrix

    def joined_shape(names: list[str]) -> Shape:
        rows, *columns = shapes[names[0]]
        shape = (len(names) * rows, *columns)
        return shape[::-1] if is_transposed(names) else shape

    def join(names: list[str]) -> Floats:
        arrays = [tensors[name] if name in tensors else np.zeros(shapes[name], np.float32) for name in names]
        whole = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        return np.ascontiguousarray(whole.T if is_transposed(names) else whole)

    return LazyTensors(
        {name: partial(join, names) for name, names in parts.items()},
        {name: joined_shape(names) for name, names in parts.items()},
    )
