"""How kernels are compiled, and kept on disk between runs."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.registry import cpu_target

from gpt2kit.system.disk_cache import cache_folder, digest
from gpt2kit.system.terminal import notify

# Kernels never allocate or raise, so they need neither reference counts nor division checks.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """A function that only other kernels call."""
    options: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}
    return numba.njit(**options)(function)


def entry_point(function: Callable[..., Any]) -> Any:
    """A kernel that Python calls. It is cached, together with all that it calls."""
    dispatcher: Any = numba.njit(**_OPTIONS)(function)
    dispatcher._cache = _KernelCache(function)
    return dispatcher


@cache
def source_digest(*modules: str) -> str:
    """Changes with any edit to the package's modules that match."""
    paths = sorted(path for module in modules for path in Path(__file__).parents[1].glob(f"{module}.py"))
    return digest(*(hashlib.sha256(path.read_bytes()).digest() for path in paths))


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
        return digest(source_digest("kernels/*"), Path(self._py_file).read_bytes())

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
