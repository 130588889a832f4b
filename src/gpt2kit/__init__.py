"""GPT-2 on your own machine: readable, exact and fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpt2kit.config import GPTConfig
from gpt2kit.errors import Error, require_extra

if TYPE_CHECKING:
    from gpt2kit.classifier import load_classifier
    from gpt2kit.inspection import inspect
    from gpt2kit.language_model import LanguageModel, load
    from gpt2kit.model import GPTModel
    from gpt2kit.training import finetune

__version__ = "0.1.0"
__all__ = [
    "Error",
    "GPTConfig",
    "GPTModel",
    "LanguageModel",
    "finetune",
    "inspect",
    "load",
    "load_classifier",
]

# Imported on first use, because torch takes longer to import than a short command takes to run.
_WITHOUT_TORCH = {
    "LanguageModel": "language_model",
    "load": "language_model",
    "load_classifier": "classifier",
}
_WITH_TORCH = {"GPTModel": "model", "finetune": "training", "inspect": "inspection"}


def __getattr__(name: str) -> Any:
    if name in _WITH_TORCH:
        require_extra("torch", f"gpt2kit.{name}")
    elif name not in _WITHOUT_TORCH:
        raise AttributeError(f"module 'gpt2kit' has no attribute {name!r}")
    return getattr(import_module(f"gpt2kit.{(_WITH_TORCH | _WITHOUT_TORCH)[name]}"), name)
