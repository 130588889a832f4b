"""What beam search and `choices` have in common: they weigh several continuations of one prompt."""

from abc import ABC, abstractmethod
from itertools import islice

import numpy as np

from gpt2kit.engines.protocol import Engine, Floats, Run
from gpt2kit.generation.logprobs import log_softmax
from gpt2kit.generation.prefill import PromptState


class Search(PromptState, ABC):
    """Its continuations are forks of the prompt's KV cache. Its outputs get all their tokens at the end."""

    @abstractmethod
    def runs(self) -> list[Run]:
        """What to run in this step. The first step's run ends the prefill."""

    @abstractmethod
    def accept(self, logprobs: list[Floats]) -> None:
        """Takes a row of log-probabilities for each output of those runs."""


def advance_searches(engine: Engine, searches: list[Search]) -> None:
    """One step of each search. They share passes, of a size that bounds the memory for their logits."""
    remaining = searches[::-1]
    while remaining:
        runs: dict[Search, list[Run]] = {}
        while remaining and sum(search.rows for search in runs) < engine.max_batch:
            search = remaining.pop()
            runs[search] = search.runs()
        batch = [run for own in runs.values() for run in own]
        predictions = iter(engine.logits(batch, searches[0].request.vocabulary))
        for search, own in runs.items():
            count = sum(run.outputs for run in own)
            logprobs = [log_softmax(values) for values, _ in islice(predictions, count)]
            if any(np.isnan(row[0]) for row in logprobs):
                search.fail(search.request.processors.failure(all_banned=False))
            else:
                search.accept(logprobs)
