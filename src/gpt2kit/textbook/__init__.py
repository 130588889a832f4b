"""The calls that notebooks from "Build a Large Language Model (From Scratch)" make, without TensorFlow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpt2kit.errors import require_extra
from gpt2kit.textbook.params import download_and_load_gpt2, latest_checkpoint, load_gpt2_params_from_tf_ckpt

if TYPE_CHECKING:
    from gpt2kit.model import GPTModel, MultiHeadAttention
    from gpt2kit.textbook.greedy import generate_text_simple
    from gpt2kit.textbook.loading import load_weights, load_weights_into_gpt
    from gpt2kit.textbook.tokens import gpt_tokenizer, text_to_token_ids, token_ids_to_text

__all__ = [
    "GPTModel",
    "MultiHeadAttention",
    "download_and_load_gpt2",
    "generate_text_simple",
    "gpt_tokenizer",
    "latest_checkpoint",
    "load_gpt2_params_from_tf_ckpt",
    "load_weights",
    "load_weights_into_gpt",
    "text_to_token_ids",
    "token_ids_to_text",
]

# Imported on first use, so that reading a checkpoint into NumPy needs no torch.
_WITH_TORCH = {
    "model": ("GPTModel", "MultiHeadAttention"),
    "textbook.greedy": ("generate_text_simple",),
    "textbook.loading": ("load_weights", "load_weights_into_gpt"),
    "textbook.tokens": ("gpt_tokenizer", "text_to_token_ids", "token_ids_to_text"),
}


def __getattr__(name: str) -> Any:
    for module, names in _WITH_TORCH.items():
        if name in names:
            require_extra("torch", f"{__name__}.{name}")
            return getattr(import_module(f"gpt2kit.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
