"""Which tokens start and end a model's texts, from what its config files and its tokenizer each say."""

import copy
from collections.abc import Mapping
from typing import Any

from gpt2kit.tokenizer import END_OF_TEXT, NO_TOKEN, Tokenizer

# transformers writes this id into the config of any GPT-2, whatever its vocabulary, unless told another.
DEFAULT_ID = 50256


def stated_ids(settings: Mapping[str, Any], key: str, vocab_size: int) -> list[int]:
    """The id, or list of ids, that a config gives under `key`, less any that the model does not have."""
    value = settings.get(key)
    ids = value if isinstance(value, list) else [value]
    return [number for number in ids if type(number) is int and 0 <= number < vocab_size]


def fit_to_model(tokenizer: Tokenizer, vocab_size: int, generation_config: Mapping[str, Any]) -> Tokenizer:
    """A copy of `tokenizer` with the start, end and padding tokens of one model.

    An id in `generation_config` comes before the tokenizer's own, unless it is only transformers' default.
    No id is outside the model's `vocab_size`.
    """
    size = min(vocab_size, tokenizer.vocab_size)
    default_is_special = tokenizer.backend.id_to_token(DEFAULT_ID) == END_OF_TEXT

    def choose(key: str, own: tuple[int, ...]) -> list[int]:
        stated = stated_ids(generation_config, key, size)
        if stated == [DEFAULT_ID] and not default_is_special:
            stated = []
        if stated in ([], [DEFAULT_ID]):
            stated = [*(number for number in own if 0 <= number < size), *stated]
        return sorted(dict.fromkeys(stated), key=lambda number: number not in own)

    fitted = copy.copy(tokenizer)
    fitted.eos_ids = tuple(choose("eos_token_id", tokenizer.eos_ids))
    starts = (*tokenizer.prefix_ids, *choose("bos_token_id", (tokenizer.bos_id,)), fitted.eos_id)
    fitted.bos_id = starts[0]
    fitted.pad_id = (*choose("pad_token_id", (tokenizer.pad_id,)), NO_TOKEN)[0]
    return fitted
