"""Text to tensors of token ids and back, as notebooks do it."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from gpt2kit.checkpoints import Source
from gpt2kit.checkpoints.tokenizer_files import open_tokenizer
from gpt2kit.errors import ArgumentError
from gpt2kit.tokenizer import END_OF_TEXT, Tokenizer


class NotebookTokenizer(Tokenizer):
    """Also answers the calls that notebooks make on transformers' tokenizers and on tiktoken's."""

    def __call__(self, text: str, return_tensors: str | None = None) -> dict[str, Any]:
        token_ids = self.encode(text)
        fields = {"input_ids": token_ids, "attention_mask": [1] * len(token_ids)}
        return {name: _as_asked(values, return_tensors) for name, values in fields.items()}

    def encode(
        self,
        text: str,
        special: bool = True,
        *,
        allowed_special: Collection[str] = (),
        return_tensors: str | None = None,
    ) -> Any:
        """`allowed_special` is tiktoken's, and changes nothing: end-of-text is always allowed here."""
        return _as_asked(super().encode(text, special), return_tensors)

    def decode(self, token_ids: Iterable[int] | int, skip_special_tokens: bool = False) -> str:
        """One id, or one text's ids: a list, or a tensor of shape `[time]` or `[1, time]`."""
        row = _one_row(token_ids)
        return super().decode(i for i in row if not (skip_special_tokens and i == self.eos_id))

    @property
    def eos_token_id(self) -> int:
        return self.eos_id


def gpt_tokenizer(source: Source = "gpt2") -> NotebookTokenizer:
    """The tokenizer of a size, Hub id or folder. No weights are fetched."""
    tokenizer = open_tokenizer(source)
    return NotebookTokenizer(tokenizer.backend, tokenizer.eos_id)


def text_to_token_ids(text: str, tokenizer: Any) -> Tensor:
    """`[1, time]`. The tokenizer may be ours, tiktoken's or transformers'."""
    options = {"allowed_special": {END_OF_TEXT}} if hasattr(tokenizer, "encode_ordinary") else {}
    return _as_asked(tokenizer.encode(text, **options), "pt")


def token_ids_to_text(token_ids: Tensor, tokenizer: Any) -> str:
    return tokenizer.decode(_one_row(token_ids))


def _as_asked(values: list[int], return_tensors: str | None) -> Any:
    if return_tensors not in (None, "pt"):
        raise ArgumentError(f"return_tensors must be 'pt' or None, not {return_tensors!r}")
    return torch.tensor([values], dtype=torch.long) if return_tensors else values


def _one_row(token_ids: Any) -> list[int]:
    tensor = torch.as_tensor(token_ids)
    if tensor.ndim > 1 and tensor.numel() != tensor.shape[-1]:
        raise ArgumentError(
            f"token ids of shape {list(tensor.shape)} are several texts: decode a row at a time"
        )
    return tensor.flatten().tolist()
