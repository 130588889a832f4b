"""A new tokenizer for a model that is trained from scratch."""

from collections.abc import Iterable, Iterator

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from gpt2kit.tokenizer import END_OF_TEXT, Tokenizer, character_backend

DEFAULT_VOCAB_SIZE = 4096
SMALLEST_BPE = 257  # every byte, and the end token


def character_tokenizer(texts: Iterable[str]) -> Tokenizer:
    """A token for each character of `texts`, in Unicode's order, and then the end token."""
    characters: set[str] = set()
    for text in _without_end_tokens(texts):
        characters.update(text)
    return _with_end_token(character_backend({char: i for i, char in enumerate(sorted(characters))}))


def bpe_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """GPT-2's kind, a byte-level BPE, with merges learned from `texts`. Little text gives fewer tokens."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - 1,
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_without_end_tokens(texts), trainer)
    return _with_end_token(backend)


def _without_end_tokens(texts: Iterable[str]) -> Iterator[str]:
    return (part for text in texts for part in text.split(END_OF_TEXT))


def _with_end_token(backend: tokenizers.Tokenizer) -> Tokenizer:
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend)
