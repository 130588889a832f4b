"""The head's part of a pass: from the outputs that the blocks have left to predictions or scores."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gpt2kit.engines.cpu.executor import LogitsRequest
from gpt2kit.engines.cpu.program import HEAD_ROWS, Buffer, Operation, Program, Transformer, address
from gpt2kit.engines.protocol import Floats, Logits, Run
from gpt2kit.kernels.records import Rows
from gpt2kit.kernels.sampling import NO_EDITS, SamplingRecord, as_record
from gpt2kit.kernels.softmax import LogSoftmax

_INT4_TOP_K = 64  # the 4-bit head is trusted to find at most this many best tokens
_CERTAIN = np.broadcast_to(np.float32(0), 1)  # the logit of a token that has been sampled
_NO_PARAMS = SamplingRecord(temperature=0, top_k=0, top_p=0, min_p=0, key=0, edits=NO_EDITS)

RunHead = Callable[[Program, Sequence[int], int], None]  # a program, its rows and the vocabulary


def predict(model: Transformer, run_head: RunHead, runs: Sequence[Run], vocabulary: int) -> list[Logits]:
    """A prediction for each output of the runs that have just been through the blocks."""
    requests = list(_requests(model, runs, vocabulary))
    predictions: dict[int, Logits] = {}
    for first in range(0, len(requests), HEAD_ROWS):
        part = requests[first : first + HEAD_ROWS]
        for program in {program for program, _ in part}:
            chosen = {first + i: request for i, (its, request) in enumerate(part) if its is program}
            model.requests[: len(chosen)] = list(chosen.values())
            run_head(program, list(chosen), vocabulary)
            predictions.update(zip(chosen, _results(model, list(chosen.values())), strict=True))
    return [predictions[output] for output in range(len(requests))]


def _requests(
    model: Transformer, runs: Sequence[Run], vocabulary: int
) -> Iterator[tuple[Program, LogitsRequest]]:
    """Which head a row gets depends on that row's run alone, never on the rows beside it."""
    for run in runs:
        program = model.predict
        shortlist = run.top_k if 0 < run.top_k < vocabulary else 0
        if model.predict_with_int4 and 0 < shortlist <= _INT4_TOP_K:
            program = model.predict_with_int4
            shortlist = 32 + 6 * shortlist  # so many of the 4-bit head's best tokens hold the true best
        for output, token in enumerate(run.tokens[len(run.tokens) - run.outputs :]):
            samples = output < len(run.sampling)
            params = as_record(run.sampling[output]) if samples else _NO_PARAMS
            yield program, LogitsRequest(token, shortlist, samples, params)


def _results(model: Transformer, requests: list[LogitsRequest]) -> Iterator[Logits]:
    """Copies of what the head has left in the model's buffers."""
    sampled = model.sampled[: len(requests), None].copy()
    for row, request in enumerate(requests):
        if request.samples:
            yield Logits(_CERTAIN, sampled[row])
        else:
            count = model.counts[row]
            ids = model.ids.array[row, :count].copy() if request.shortlist else None
            yield Logits(model.logits.array[row, :count].copy(), ids)


def score(
    model: Transformer, run_head: RunHead, targets: NDArray[np.int64], top: int, groups: Buffer, out: Floats
) -> None:
    """Writes a row of `LogSoftmax`'s results for each output that has just been through the blocks."""
    vocabulary = model.logits.width
    for first in range(0, len(targets), HEAD_ROWS):
        reduce = LogSoftmax(
            logits=model.logits.rows,
            columns=vocabulary,
            targets=address(targets[first:]),
            groups=groups.rows,
            n_groups=len(groups.array),
            top=top,
            out=Rows(address(out[first:]), out.strides[0]),
        )
        program = Program([*model.head, Operation(reduce)], model.current)
        run_head(program, range(first, min(len(targets), first + HEAD_ROWS)), vocabulary)
