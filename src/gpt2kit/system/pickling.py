"""Sending a model to another process, as `pool.map(lm.generate, prompts)` does.

Mapped weights, threads and locks cannot be pickled. What travels is the call that loads the model again.
"""

import secrets
import weakref
from collections.abc import Callable
from typing import Any, Self

from gpt2kit.errors import ArgumentError, CheckpointError

_in_this_process: "weakref.WeakValueDictionary[str, Reloadable]" = weakref.WeakValueDictionary()
# A pool sends the model anew with each task, so a worker holds on to the last that it loaded.
_last_reloaded: "list[Reloadable]" = []


class Reloadable:
    """A model that pickles as the way to load it. A process that has it already uses that one."""

    _reload: Callable[[], Self] | None = None

    @property
    def fingerprint(self) -> str | None:
        """What must be the same when it has been loaded again."""
        raise NotImplementedError

    def reloaded_by(self, reload: Callable[[], Self], identity: str | None = None) -> Self:
        """Notes a picklable call that loads this model, and gives the model."""
        self._reload = reload
        self._identity = identity or secrets.token_hex()
        _in_this_process[self._identity] = self
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reload is None:
            raise ArgumentError("only a model from gpt2kit.load can be pickled")
        return _restore, (self._reload, self._identity, self.fingerprint)


def _restore(reload: Callable[[], Reloadable], identity: str, fingerprint: str | None) -> Reloadable:
    if (model := _in_this_process.get(identity)) is not None:
        return model
    model = reload()
    if model.fingerprint != fingerprint:
        raise CheckpointError("the model's files have changed since it was pickled: load it again")
    _last_reloaded[:] = [model]
    return model.reloaded_by(reload, identity)
