"""The one form that every task's data takes, and how it is split and put in order."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.errors import DataError

NO_TARGET = -100  # as PyTorch and transformers spell it
SINGLE_LABEL = "single_label_classification"  # the `problem_type` of every classifier that is trained here


class Example(NamedTuple):
    """The model reads `tokens`; its last `len(targets)` positions should predict `targets`.

    Running text has a target at every position, an instruction at those of its answer, and a
    labelled text only at its last. A target of -100 is skipped, as a conversation's later questions are.
    """

    tokens: NDArray
    targets: NDArray

    @property
    def n_targets(self) -> int:
        return int(np.count_nonzero(self.targets != NO_TARGET))


@dataclass
class Dataset:
    """A task's data, tokenized and split."""

    train: Sequence[Example]
    held_out: Sequence[Example]
    notes: list[str] = field(default_factory=list)  # a count of everything that was cut or left out
    labels: tuple[str, ...] = ()
    template: Mapping[str, str] | None = None  # these two are saved with the model
    chat_template: str | None = None

    def fingerprint(self) -> str:
        """Changes if any example does. Saved runs hold it, so its recipe is part of their format."""
        digest = hashlib.sha256(json.dumps([self.labels, len(self.train), len(self.held_out)]).encode())
        for example in chain(self.train, self.held_out):
            for ids in example:
                digest.update(f"{len(ids)}:".encode() + ids.astype("<i4").tobytes())
        return digest.hexdigest()


def keys_of(contents: Iterable[bytes]) -> NDArray[np.uint64]:
    """A number for each content, equal for equal contents."""
    digests = (hashlib.blake2b(content, digest_size=8).digest() for content in contents)
    return np.fromiter((int.from_bytes(digest) for digest in digests), np.uint64)


def hold_out(keys: NDArray, wanted: float, seed: int) -> NDArray[np.bool_]:
    """Marks about `wanted` keys, at random. Equal keys go together, and at least half stay behind."""
    _, group_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    chosen = np.zeros(len(sizes), bool)
    count = 0
    for group in np.random.default_rng(seed).permutation(len(sizes)):
        if count >= max(1, round(wanted)):
            break
        if count + sizes[group] <= len(keys) // 2:
            chosen[group] = True
            count += sizes[group]
    return chosen[group_of]


def counted(count: int, noun: str) -> str:
    """As in "1 row" and "2,000 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def nothing_to_hold_out(name: str) -> DataError:
    return DataError(
        f"{name} has too little distinct text to hold any out: "
        "add more, give --eval-data, or train on all of it with --eval-fraction 0"
    )


def steps_per_epoch(n_examples: int, batch_size: int) -> int:
    return math.ceil(n_examples / batch_size)


def shuffled_batches(n_examples: int, batch_size: int, seed: int, first_step: int = 0) -> Iterator[NDArray]:
    """Each step's example numbers, without end. They depend on nothing else, so a run can start anywhere."""
    n_batches = steps_per_epoch(n_examples, batch_size)
    epoch, skipped = divmod(first_step, n_batches)
    while True:
        order = np.random.default_rng([seed, epoch]).permutation(n_examples)
        yield from np.array_split(order, n_batches)[skipped:]  # no last batch of one example
        epoch += 1
        skipped = 0
