"""A user's own `GPTModel` as a backend. Its hooks and replaced layers count whenever it has any.

A hook may use positions (`x[:, -1] += v`), mix tokens, or read a variable that changes between calls,
so keys and values that were computed under one cannot be trusted later. An altered module is therefore
called on each whole sequence, as the book's loop would call it, and the pages keep just the tokens.
They only ever hold the unaltered model's keys and values, and catch up once the hooks are gone.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpt2kit.backends.protocol import BlockTable, Chunk, PageCopy
from gpt2kit.backends.pytorch.backend import TorchBackend
from gpt2kit.backends.pytorch.passes import PAGE_SIZE, Indices
from gpt2kit.checking.tracing import evaluating
from gpt2kit.checkpoints import Checkpoint
from gpt2kit.model import GPTModel
from gpt2kit.modules import is_altered

_POSITION = np.dtype([("token", np.int64), ("is_computed", np.bool_)])  # whether it has its keys and values


class LiveModuleBackend(TorchBackend):
    """Runs `module` itself while it is altered, and otherwise `checkpoint`, a copy of its weights.

    The other arguments are `TorchBackend`'s.
    """

    def __init__(self, module: GPTModel, checkpoint: Checkpoint, *arguments: Any) -> None:
        super().__init__(checkpoint, *arguments)
        self.memory_bound_rows = 1  # no drafts: to a hook, the last position must be the one being predicted
        self.max_steps = 1  # hooks are looked for at every step
        self._module = module
        self._layers_when_loaded = list(module.modules())
        self._positions = np.zeros((0, PAGE_SIZE), _POSITION)  # a row for each page

    @property
    def module(self) -> GPTModel | None:
        """The user's module, if it is what would run now."""
        has_other_layers = list(self._module.modules()) != self._layers_when_loaded
        return self._module if has_other_layers or is_altered(self._module) else None

    def resize(self, pages: int) -> None:
        super().resize(pages)
        self._positions = np.resize(self._positions, (pages, PAGE_SIZE))

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        super().copy_pages(copies)
        for source, target, _ in copies:
            self._positions[target] = self._positions[source]

    def _logits(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Indices, Tensor]]:
        if self.module is None:
            return super()._logits(chunks)
        return ((outputs, logits) for outputs, (logits,) in self._outputs_of([self._module], chunks))

    def _hidden_states(
        self, chunks: Sequence[Chunk], layers: Sequence[int]
    ) -> Iterator[tuple[Indices, list[Tensor]]]:
        if model := self.module:
            *inner_blocks, _ = model.trf_blocks
            sources = [model.drop_emb, *inner_blocks, model.final_norm]
            yield from self._outputs_of([sources[layer] for layer in layers], chunks)
            return
        yield from super()._hidden_states([self._caught_up(chunk) for chunk in chunks], layers)
        for chunk in chunks:
            if chunk.cache:
                self._positions["is_computed"][_places(chunk.cache, len(chunk.tokens))] = True

    def _whole_text(self, chunk: Chunk) -> list[int]:
        """Notes the chunk's tokens in its pages, and gives its sequence's tokens from the start."""
        if chunk.cache is None:
            return list(chunk.tokens)
        pages, offsets = _places(chunk.cache, len(chunk.tokens))
        new = pages[chunk.cache.length :], offsets[chunk.cache.length :]
        self._positions[new] = [(token, False) for token in chunk.tokens]
        return self._positions["token"][pages, offsets].tolist()

    def _caught_up(self, chunk: Chunk) -> Chunk:
        """The chunk, extended back to the first position whose keys and values are missing."""
        tokens = self._whole_text(chunk)
        if chunk.cache is None:
            return chunk
        start = int(self._positions["is_computed"][_places(chunk.cache, len(chunk.tokens))].argmin())
        return Chunk(BlockTable(chunk.cache.pages, start), tokens[start:], chunk.outputs)

    def _outputs_of(
        self, layers: list[nn.Module], chunks: Sequence[Chunk]
    ) -> Iterator[tuple[Indices, list[Tensor]]]:
        """Calls the module on each sequence alone, and gives the outputs of `layers`, after any hooks."""
        done = 0
        for chunk in chunks:
            tokens = self._whole_text(chunk)
            if chunk.outputs:
                outputs = self._call_module(tokens, layers)
                own = [
                    outputs[layer][0, -chunk.outputs :].to(self._device, torch.float32) for layer in layers
                ]
                yield done + np.arange(chunk.outputs), own
                done += chunk.outputs

    def _call_module(self, tokens: list[int], layers: list[nn.Module]) -> dict[nn.Module, Tensor]:
        outputs: dict[nn.Module, Tensor] = {}
        with evaluating(self._module), ExitStack() as hooks:
            for layer in layers:  # its output is copied, since a later hook may write into it
                hooks.enter_context(
                    layer.register_forward_hook(lambda own, _, x: outputs.update({own: x.clone()}))
                )
            self._module(torch.tensor([tokens], device=next(self._module.parameters()).device))
        return outputs


def _places(cache: BlockTable, new_tokens: int) -> tuple[Indices, Indices]:
    """The page of each of a sequence's positions, and its place in that page."""
    indices, offsets = np.divmod(np.arange(cache.length + new_tokens), PAGE_SIZE)
    return np.array(cache.pages)[indices], offsets
