"""Runs a program: a list of steps, each a kernel with its arguments. A whole pass is one call from Python."""

from typing import NamedTuple

from gpt2kit.kernels import linear, simd
from gpt2kit.kernels.attention import AppendKV, Attention, append_long, attend
from gpt2kit.kernels.bigrams import recycle
from gpt2kit.kernels.compiler import entry_point, kernel
from gpt2kit.kernels.intrinsics import Address, floats, ints, longs
from gpt2kit.kernels.isa import LANES
from gpt2kit.kernels.norm import ROWS_PER_TASK, Norm, norm
from gpt2kit.kernels.quantize import Activations
from gpt2kit.kernels.records import Rows, ceil_div, reader, row_at
from gpt2kit.kernels.sampling import SamplingRecord, edit_listed_logits, edit_logits, sample
from gpt2kit.kernels.softmax import LogSoftmax, log_softmax
from gpt2kit.kernels.spans import position_of, read_span
from gpt2kit.kernels.thread_pool import parallel_for
from gpt2kit.kernels.top_k import shortlist


class Pass(NamedTuple):
    """What changes from one run of a program to the next."""

    rows: int
    outputs: int  # how many of the rows need a prediction
    scratch: Rows  # a row for each thread
    spans: Address = 0  # for the blocks
    n_spans: int = 0
    query_splits: int = 1
    vocabulary: int = 0  # for the head: how many of the first logits count


class Step(NamedTuple):
    operation: int  # its place in OPERATIONS
    arguments: Address  # of that operation's record
    outputs_only: bool  # whether it works only on the rows that need a prediction
    current: Address  # of the `Pass`


class Embed(NamedTuple):
    tokens: Address  # int64 [rows]
    token_table: Address  # [vocabulary, columns]
    position_table: Address  # [window, columns]
    columns: int
    out: Rows


class Gather(NamedTuple):
    x: Rows
    columns: int


class LogitsRequest(NamedTuple):
    """What is wanted of one row of logits."""

    token: int  # the one that the row follows
    shortlist: int  # how many of the highest to keep; 0 keeps all, in order
    samples: bool
    params: SamplingRecord


class Predict(NamedTuple):
    logits: Rows
    requests: Address
    x: Activations  # the head's input
    rescoring: linear.PackedMatrix  # if it has an address, it gives the shortlist new logits
    bigrams: Address  # a table that learns from each shortlist
    ids: Rows  # int32, out: the shortlist's tokens
    counts: Address  # int64 [rows], out: the shortlist's length
    tokens: Address  # int32 [rows], out: the sampled tokens


OPERATIONS = (Embed, Norm, linear.Linear, AppendKV, Attention, Gather, Predict, LogSoftmax)
_EMBED, _NORM, _LINEAR, _APPEND_KV, _ATTENTION, _GATHER, _PREDICT, _LOG_SOFTMAX = range(len(OPERATIONS))
_embed_at, _norm_at, _linear_at, _append_kv_at, _attention_at, _gather_at, _predict_at, _log_softmax_at = map(
    reader, OPERATIONS
)
_pass_at, _step_at, _request_at = map(reader, (Pass, Step, LogitsRequest))


@kernel
def _embed(op: Embed, current: Pass, task: int) -> None:
    """out = token_table[token] + position_table[position]. A task is one sequence."""
    span = read_span(current.spans, task)
    for i in range(span.rows):
        token = floats(op.token_table) + longs(op.tokens)[span.first_row + i] * op.columns
        position = floats(op.position_table) + position_of(span, i) * op.columns
        out = floats(row_at(op.out, span.first_row + i))
        for j in range(0, op.columns, LANES):
            simd.store(out + j, simd.load(token + j) + simd.load(position + j))


@kernel
def _gather(op: Gather, current: Pass) -> None:
    """Move the rows that need a prediction to the front."""
    for index in range(current.n_spans):
        span = read_span(current.spans, index)
        for i in range(span.outputs):
            row = floats(row_at(op.x, span.first_row + span.rows - span.outputs + i))
            out = floats(row_at(op.x, span.first_output + i))
            for j in range(0, op.columns, LANES):
                simd.store(out + j, simd.load(row + j))


@kernel
def _predict(op: Predict, vocabulary: int, row: int, scratch: Address) -> None:
    """Edit a row's logits, shortlist them and sample from them where they lie. A task is one row."""
    request = _request_at(op.requests, row)
    logits = floats(row_at(op.logits, row))
    ids = ints(row_at(op.ids, row))
    edit_logits(request.params.edits, logits, vocabulary)
    count = vocabulary
    if request.shortlist:
        count = shortlist(logits, vocabulary, request.shortlist, ids, floats(scratch))
    if op.rescoring.address:
        linear.listed_columns(op.x, row, op.rescoring, ids, count, logits)
        edit_listed_logits(request.params.edits, logits, ids, count, vocabulary, floats(scratch))
    if request.shortlist:
        recycle(op.bigrams, request.token, logits, ids, count, floats(scratch))
    longs(op.counts)[row] = count
    if request.samples:
        ints(op.tokens)[row] = sample(request.params, logits, ids, request.shortlist > 0, count, scratch)


@kernel
def _count_tasks(step: Step) -> int:
    current = _pass_at(step.current, 0)
    rows = current.outputs if step.outputs_only else current.rows
    if step.operation == _LINEAR:
        return linear.count_tasks(_linear_at(step.arguments, 0), rows)
    if step.operation == _NORM:
        return ceil_div(rows, ROWS_PER_TASK)
    if step.operation == _ATTENTION:
        return current.n_spans * _attention_at(step.arguments, 0).heads * current.query_splits
    if step.operation == _APPEND_KV:
        heads = _append_kv_at(step.arguments, 0).attention.heads
        return current.n_spans * heads * current.query_splits if current.query_splits > 1 else 0
    if step.operation == _EMBED:
        return current.n_spans
    if step.operation == _GATHER:
        return 1 if current.outputs < current.rows else 0
    return rows


def run_task(step_address: Address, task: int, thread: int) -> None:
    """The task function of every program."""
    step = _step_at(step_address, 0)
    current = _pass_at(step.current, 0)
    rows = current.outputs if step.outputs_only else current.rows
    scratch = row_at(current.scratch, thread)
    if step.operation == _LINEAR:
        linear.linear(_linear_at(step.arguments, 0), task, rows, scratch)
    elif step.operation == _NORM:
        norm(_norm_at(step.arguments, 0), task, rows, scratch)
    elif step.operation == _ATTENTION:
        attention = _attention_at(step.arguments, 0)
        attend(attention, current.spans, current.n_spans, current.query_splits, task, scratch)
    elif step.operation == _APPEND_KV:
        append_long(_append_kv_at(step.arguments, 0).attention, current.spans, current.n_spans, task)
    elif step.operation == _EMBED:
        _embed(_embed_at(step.arguments, 0), current, task)
    elif step.operation == _GATHER:
        _gather(_gather_at(step.arguments, 0), current)
    elif step.operation == _PREDICT:
        _predict(_predict_at(step.arguments, 0), current.vocabulary, task, scratch)
    else:
        log_softmax(_log_softmax_at(step.arguments, 0), task, scratch)


@entry_point
def run_steps(pool: Address, function: Address, steps: Address, count: int, stride: int) -> None:
    """Run each step's tasks on all threads, and wait for them before the next step's."""
    for step in range(steps, steps + count * stride, stride):
        parallel_for(pool, function, step, _count_tasks(_step_at(step, 0)))
