"""How kernels are compiled, and kept on disk between runs. Every use of Numba's private classes is here."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import caching
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target

from gpt2kit.system.disk_cache import cache_folder, digest, source_digest
from gpt2kit.system.terminal import notify

# Kernels never allocate or raise, so they need neither reference counts nor division checks.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_ENTRY_OPTIONS = _OPTIONS | {"no_cfunc_wrapper": True}
_INNER_OPTIONS = _ENTRY_OPTIONS | {"no_cpython_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that only other kernels call."""
    dispatcher: Any = numba.njit(**_INNER_OPTIONS)(function)
    # Left alone, Numba compiles a function again for every constant that is passed to it.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda kinds, named: template(list(map(types.unliteral, kinds)), named)
    return dispatcher


def entry_point(function: Callable[..., Any]) -> Any:
    """Compile a kernel that Python calls. It is cached on disk, together with all that it calls."""
    dispatcher: Any = numba.njit(**_ENTRY_OPTIONS)(function)
    dispatcher._cache = _KernelCache(function)
    return dispatcher


@cache
def task_function(function: Callable[[int, int, int], None]) -> int:
    """Compile and cache `function(argument, task, thread)`, and give its address, for `parallel_for`."""
    compiled: Any = CFunc(function, ((types.int64,) * 3, types.void), {}, dict(_OPTIONS))
    compiled._cache = _KernelCache(function)
    compiled.compile()
    return compiled.address


@cache
def _announce_compiling() -> None:
    notify("compiling the engine for this processor (first run only)...")


class _Locator(caching._CacheLocator):
    """Numba's own locators miss a change in another file, and pass over a read-only folder."""

    def __init__(self, source: str) -> None:
        self._py_file = source

    @classmethod
    def from_function(cls, function: Callable[..., Any], source: str) -> "_Locator":
        return cls(source)

    def get_cache_path(self) -> str:
        processor = cpu_target.target_context.codegen().magic_tuple()
        return str(cache_folder() / "kernels" / digest(numba.__version__, processor))

    def get_source_stamp(self) -> str:
        beside = sorted(Path(self._py_file).parent.glob("*.py"))
        return digest(source_digest("kernels/*"), [path.read_bytes() for path in beside])

    def get_disambiguator(self) -> str:
        return "kernel"


class _Storage(caching.CompileResultCacheImpl):
    _locator_classes: Any = (_Locator,)


class _KernelCache(caching.FunctionCache):
    _impl_class = _Storage

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base class first loads Numba's whole compiler, which finished code has no use for.
        try:
            compiled = self._load_overload(signature, context)
        except Exception:  # a damaged file is as good as none
            compiled = None
            with suppress(OSError):
                self.flush()
        if compiled is None:
            _announce_compiling()
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # the folder is read-only, full or damaged
            self._save_overload(signature, compiled)
