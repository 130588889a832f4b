"""The tables through which Python tells the kernels what to do. Places are plain addresses."""

import numpy as np

from gpt2kit.kernels.simd import record_reader

EMBED, PREPARE, PROJECT, ATTEND, GATHER, NARROW, RESCORE, CHOOSE, SUMMARISE = range(9)  # operations
STORE, ADD, GELU_TANH, GELU, RELU = range(5)  # what a projection does with its results


def _fields(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


# One operation of the transformer. Each reads the fields that it needs; an address of 0 means none.
STEP = np.dtype(
    [
        *_fields("operation", "outputs_only", "finish"),
        *_fields("kind"),  # of the weights, or of the cache; see tiles.py
        *_fields("source", "source_stride", "target", "target_stride"),  # rows in and out; strides in bytes
        *_fields("width", "columns"),  # of a row in, and of a row out
        *_fields("weights", "scales", "bias", "column_sums"),
        *_fields("row_scales", "row_sums"),  # of quantised rows
        *_fields("picks"),  # which source rows to read, if not all in order
        *_fields("layer", "heads"),
        ("epsilon", np.float64),  # negative: no layer norm
    ]
)

# One sequence's share of a pass.
RUN = np.dtype(
    [
        *_fields("cache", "capacity", "start"),
        *_fields("original", "copied"),  # the cache that a draft's is a copy of, and up to which position
        *_fields("first_row", "rows", "first_output", "outputs"),
    ]
)

# How one output's token is drawn: `protocol.SamplingParams`, with the adjustments' address.
DRAW = np.dtype(
    [
        ("temperature", np.float64),  # negative: no token is drawn
        *_fields("top_k"),
        ("top_p", np.float64),
        ("min_p", np.float64),
        *_fields("key", "adjustments"),
    ]
)
NO_DRAW = (-1, 0, 0, 0, 0, 0)

# One call into the kernels.
JOB = np.dtype(
    [
        *_fields("steps", "n_steps", "n_runs", "rows", "outputs", "vocabulary"),
        *_fields("top", "groups", "n_groups"),  # what SUMMARISE reports
        *_fields("runs", "tokens"),
        *_fields("requests"),  # for each output: how many to keep (NARROW), or the target (SUMMARISE)
        *_fields("draws", "ids", "counts", "drawn", "results"),
        *_fields("scratch", "scratch_bytes"),  # for each thread
    ]
)

STEP_BYTES, RUN_BYTES, DRAW_BYTES = STEP.itemsize, RUN.itemsize, DRAW.itemsize
step_at, run_at, draw_at, job_at = map(record_reader, (STEP, RUN, DRAW, JOB))
