"""A package's names, imported on first use: torch takes longer to import than a short command to run."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from gpt2kit.errors import require_extra

Names = Mapping[str, Sequence[str]]  # for each module under gpt2kit, the names to take from it


def import_on_use(package: str, without_torch: Names, with_torch: Names) -> Callable[[str], Any]:
    """The `__getattr__` for a package. A name that needs torch says how to install it, if it is missing."""

    def find(name: str) -> Any:
        for module, names in {**without_torch, **with_torch}.items():
            if name in names:
                if module in with_torch:
                    require_extra("torch", f"{package}.{name}")
                return getattr(import_module(f"gpt2kit.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
