"""The torch engine over a user's own `GPTModel`, whose hooks and replaced layers count whenever it has any.

A hook may use positions (`x[:, -1] += v`), mix tokens, or read a variable that changes between calls,
so keys and values that were computed under one cannot be trusted later. An altered module is therefore
called on each whole sequence, as the book's loop would call it, and a cache keeps just the tokens.
The KV cache only ever holds the unaltered model's work, and catches up once the hooks are gone.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.engines.protocol import KVCache, Run, check_fork, check_runs
from gpt2kit.engines.pytorch.engine import TorchEngine
from gpt2kit.engines.pytorch.kv_cache import Indices
from gpt2kit.model import FeedForward, GPTModel, LayerNorm, MultiHeadAttention, TransformerBlock
from gpt2kit.modules import evaluating

# Layers known to treat tokens independently, apart from attention. A subclass may not.
_KNOWN_LAYERS = {GPTModel, TransformerBlock, MultiHeadAttention, FeedForward, LayerNorm}
_KNOWN_LAYERS |= {nn.Embedding, nn.Linear, nn.Sequential, nn.Dropout, nn.GELU, nn.ReLU}


def is_altered(model: nn.Module) -> bool:
    """Whether `model` has a hook, or a layer or method that `GPTModel` would not have built."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return True
    layers = [layer for _, layer in model.named_modules(remove_duplicate=False)]
    activations = {repr(layer) for layer in layers if isinstance(layer, nn.GELU | nn.ReLU)}
    if len(activations) > 1 or len(set(layers)) < len(layers):  # blocks differ, or a layer is used twice
        return True
    return any(
        type(layer) not in _KNOWN_LAYERS
        or layer._forward_hooks
        or layer._forward_pre_hooks
        or any(map(callable, vars(layer).values()))  # a replaced forward or attend
        for layer in layers
    )


@dataclass(eq=False)
class TokenCache:
    """A sequence's tokens, with the unaltered model's keys and values for the first `kv.length` of them."""

    kv: KVCache
    tokens: list[int]
    capacity: int
    length: int


class LiveModuleEngine(TorchEngine):
    """Runs `module` itself while it is altered, and otherwise `checkpoint`, a copy of its weights.

    The other arguments are `TorchEngine`'s.
    """

    def __init__(self, module: GPTModel, checkpoint: Checkpoint, *arguments: Any) -> None:
        super().__init__(checkpoint, *arguments)
        self.free_rows = 1  # no draft tokens: to a hook, the last position must be the one being predicted
        self.max_steps = 1  # hooks are looked for at every step
        self._module = module
        self._layers_when_loaded = list(module.modules())
        self._runs_module = False  # in the call under way

    @property
    def module(self) -> GPTModel | None:
        """The user's module, if it is what would run now."""
        has_other_layers = list(self._module.modules()) != self._layers_when_loaded
        return self._module if has_other_layers or is_altered(self._module) else None

    def new_cache(self, capacity: int) -> TokenCache:
        return TokenCache(super().new_cache(capacity), [], capacity, 0)

    def fork(self, cache: KVCache, length: int, capacity: int) -> TokenCache:
        check_fork(cache, length, capacity)
        cache = cast(TokenCache, cache)
        kv = super().fork(cache.kv, min(length, cache.kv.length), capacity)
        return TokenCache(kv, cache.tokens[:length], capacity, length)

    @contextmanager
    def _running(self, runs: Sequence[Run]) -> Iterator[Sequence[Run]]:
        with self._pool.locked():
            check_runs(runs, self.config)
            self._runs_module = self.module is not None
            with super()._running([self._work_for(run) for run in runs]) as work:
                yield work
            for run in runs:
                if run.cache:
                    run.cache.length += len(run.tokens)

    def _work_for(self, run: Run) -> Run:
        """Notes the run's tokens, and gives what must be computed: all, or those that the KV cache lacks."""
        cache = cast(TokenCache | None, run.cache)
        if cache is None:
            return run
        cache.kv.length = min(cache.kv.length, cache.length)  # the caller may have rolled back
        cache.tokens = [*cache.tokens[: cache.length], *run.tokens]
        if self._runs_module:
            return run._replace(cache=None, tokens=cache.tokens)
        return run._replace(cache=cache.kv, tokens=cache.tokens[cache.kv.length :])

    def _logits(self, runs: Sequence[Run]) -> Iterator[tuple[Indices, Tensor]]:
        return self._outputs_of(self._module, runs) if self._runs_module else super()._logits(runs)

    def _hidden_states(self, runs: Sequence[Run], layer: int) -> Iterator[tuple[Indices, Tensor]]:
        if not self._runs_module:
            return super()._hidden_states(runs, layer)
        model = self._module
        *inner_blocks, _ = model.trf_blocks
        return self._outputs_of([model.drop_emb, *inner_blocks, model.final_norm][layer], runs)

    def _outputs_of(self, layer: nn.Module, runs: Sequence[Run]) -> Iterator[tuple[Indices, Tensor]]:
        """Calls the module on each run alone, and gives what `layer` put out, after the user's hooks."""
        done = 0
        for run in runs:
            if run.outputs:
                output = self._call_module(run.tokens, layer)
                yield done + np.arange(run.outputs), output[0, -run.outputs :].to(self._device, torch.float32)
                done += run.outputs

    def _call_module(self, tokens: Sequence[int], layer: nn.Module) -> Tensor:
        outputs: list[Tensor] = []
        token_ids = torch.tensor([tokens], device=next(self._module.parameters()).device)
        # Copied, since a later hook may write into it.
        with (
            evaluating(self._module),
            layer.register_forward_hook(lambda _, __, x: outputs.append(x.clone())),
        ):
            self._module(token_ids)
        return outputs[-1]
