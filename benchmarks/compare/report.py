"""Print the Markdown tables of saved results."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.compare.environments import BenchmarkError
from benchmarks.compare.results import Results, Runs, classes_of, is_single, leaders, read_results, typical
from benchmarks.compare.runtimes import OUR_FLOAT32, OUR_INT8, OUR_INT16, OURS, REFERENCE
from benchmarks.compare.workloads import ROWS


class NamedTarget(NamedTuple):
    """A speed to reach against the fastest of certain peers, whichever leads the row."""

    row: str
    ours: str
    peers: tuple[str, ...]
    ratio: float


NAMED_TARGETS = (
    NamedTarget("generate", OUR_FLOAT32, ("llama-F32", "llama-F32-flash"), 1),
    NamedTarget("generate", OUR_FLOAT32, (REFERENCE,), 3),
    NamedTarget("generate", OUR_INT8, ("llama-Q8_0", "llama-Q8_0-flash"), 1.5),
    NamedTarget("beams", OUR_FLOAT32, (REFERENCE, "ctranslate2-float32"), 2.5),
)
COMMAND_TIME_LIMITS = {"llama-F32": 1.3, REFERENCE: 0.2}  # on 124M, as shares of the peer's time
COMMAND_MEGABYTES = {OUR_FLOAT32: 900, OUR_INT16: 550, OUR_INT8: 400}


def _table(header: list[str], lines: Iterable[list[str]]) -> str:
    body = list(lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body] if body)


def _mark(*cells: Runs) -> str:
    return "†" if any(map(is_single, cells)) else ""


def _verdict(target: str, met: bool) -> str:
    return f"{target}, {'met' if met else '**missed**'}"


def timed_rows(results: Results) -> dict[str, dict[str, Runs]]:
    return {key: results["rows"][key] for key in ROWS if results["rows"].get(key)}


def rate_rows(results: Results) -> dict[str, dict[str, Runs]]:
    """The rows that are shown in tokens a second."""
    return {key: runs for key, runs in timed_rows(results).items() if ROWS[key].counted_tokens}


def rate(key: str, runs: Runs) -> float:
    return ROWS[key].counted_tokens / typical(runs)


def _runtime_table(results: Results, unit: str, rows: dict[str, dict[str, Runs]]) -> str:
    def cell(key: str, name: str) -> str:
        if not (runs := rows[key].get(name)):
            return ""
        figure = rate(key, runs) if ROWS[key].counted_tokens else 1000 * typical(runs)
        return f"{figure:,.0f}{_mark(runs)}"

    lines = ([name, kind, *(cell(key, name) for key in rows)] for name, kind in classes_of(results).items())
    return _table(
        [unit, "class", *(ROWS[key].title for key in rows)], (line for line in lines if any(line[2:]))
    )


def speed_table(results: Results) -> str:
    return _runtime_table(results, "tokens a second", rate_rows(results))


def time_table(results: Results) -> str:
    rows = {
        key: runs
        for key, runs in timed_rows(results).items()
        if ROWS[key].libraries and not ROWS[key].counted_tokens
    }
    return _runtime_table(results, "milliseconds", rows)


def _ratio(runs: dict[str, Runs], ours: str, peer: str, target: float | None) -> list[str]:
    ratio = typical(runs[peer]) / typical(runs[ours])
    verdict = _verdict(f"{target:.3g}x", ratio >= target) if target else ""
    return [ours, peer, f"{ratio:.2f}x{_mark(runs[ours], runs[peer])}", verdict]


def _target_share(results: Results) -> float:
    """Of each target. 355M and AVX2 alone must reach four fifths, and other models have no targets."""
    if results["model"] not in ("124M", "355M"):
        return 0
    return 1 if (results["model"], results["isa"]) == ("124M", "native") else 0.8


def ratio_table(results: Results) -> str:
    classes, lines = classes_of(results), []
    for key, runs in timed_rows(results).items():
        seconds = {name: typical(runs[name]) for name in runs}
        for ours, target in ROWS[key].targets.items():
            if ours in runs and (peers := leaders(seconds, classes, ours)):
                lines.append(
                    [ROWS[key].title, *_ratio(runs, ours, peers[0], (target or 0) * _target_share(results))]
                )
    return _table(["work", "runtime", "fastest peer of its class", "ratio", "target"], lines)


def named_peer_table(results: Results) -> str:
    lines = []
    for key, ours, peers, target in NAMED_TARGETS:
        runs = results["rows"].get(key, {})
        if ours in runs and (present := [name for name in peers if name in runs]):
            fastest = min(present, key=lambda name: typical(runs[name]))
            lines.append([ROWS[key].title, *_ratio(runs, ours, fastest, target)])
    return _table(["work", "runtime", "against", "ratio", "target"], lines)


def control_table(results: Results) -> str:
    lines = []
    for key, row_runs in timed_rows(results).items():
        if (control := ROWS[key].control) and (runs := row_runs.get(OUR_FLOAT32)):
            ratio = median(run["seconds"] / run["control_seconds"] for run in runs[1:])
            times = [f"{1000 * typical(runs, figure):,.0f}" for figure in ("seconds", "control_seconds")]
            verdict = _verdict(f"at most {control.limit:.3g}x", ratio <= control.limit)
            lines.append(
                [ROWS[key].title, times[0], control.title, times[1], f"{ratio:.2f}x{_mark(runs)}", verdict]
            )
    return _table([OUR_FLOAT32, "ms", "against itself", "ms", "time ratio", "target"], lines)


def hellaswag_table(results: Results) -> str:
    right = {name: runs[0]["right"] for name, runs in results["rows"].get("hellaswag", {}).items()}
    verdict = _verdict("equal", len(set(map(tuple, right.values()))) == 1) if len(right) > 1 else ""
    header = [ROWS["hellaswag"].title, "right", "right, normalised", "target"]
    return _table(header, ([name, *map(str, counts), verdict] for name, counts in right.items()))


def command_table(results: Results) -> str:
    runs, lines = results["rows"].get("command", {}), []
    peers = [peer for peer in COMMAND_TIME_LIMITS if peer in runs]
    for name in runs:
        has_targets = name in OURS and results["model"] == "124M" and results["isa"] == "native"
        megabytes = typical(runs[name], "peak_bytes") / 1e6
        line = [name, f"{typical(runs[name]):.2f}{_mark(runs[name])}", f"{megabytes:,.0f}"]
        if has_targets:
            line[-1] += (
                f" ({_verdict(f'at most {COMMAND_MEGABYTES[name]}', megabytes <= COMMAND_MEGABYTES[name])})"
            )
        for peer in peers:
            share, limit = typical(runs[name]) / typical(runs[peer]), COMMAND_TIME_LIMITS[peer]
            verdict = f" ({_verdict(f'at most {limit}', share <= limit)})" if has_targets else ""
            line.append(f"{share:.2f}{verdict}")
        lines.append(line)
    return _table(["a whole 20-token command", "seconds", "peak MB", *(f"time / {p}" for p in peers)], lines)


def quality_table(results: Results) -> str:
    lines = []
    for name, kind in classes_of(results).items():
        windows = results["runtimes"][name]["quality"].values()
        kl = " / ".join(f"{abs(window['kl']):.6f}" for window in windows)
        top = " / ".join(f"{window['same_top']:.1%}" for window in windows)
        perplexity = " / ".join(f"{window['perplexity_ratio'] - 1:+z.1%}" for window in windows)
        lines.append([name, kind, kl, top, perplexity])
    return _table(["quality on prose / code", "class", "mean KL", "same top token", "perplexity"], lines)


def title(results: Results) -> str:
    isa = ", AVX-512 off" if results["isa"] == "avx2" else ""
    threads = "one thread" if results["threads"] == 1 else f"{results['threads']} threads"
    return f"GPT-2 {results['model']}, {threads} of {results['processor']}{isa}"


def markdown(results: Results) -> str:
    method = (
        f"{results['date']}; medians of {results['rounds']} after a warm-up; text from {results['prose']}"
    )
    makers = (
        speed_table,
        time_table,
        ratio_table,
        named_peer_table,
        control_table,
        hellaswag_table,
        command_table,
    )
    tables = [table(results) for table in makers]
    legend = "† A single run. An empty cell was not measured." if "†" in "".join(tables) else ""
    versions = "; ".join(dict.fromkeys(runtime["description"] for runtime in results["runtimes"].values()))
    parts = [f"{title(results)}; {method}.", *tables, legend, quality_table(results), f"{versions}."]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare.report", description=__doc__)
    parser.add_argument("results", type=Path)
    try:
        print(markdown(read_results(parser.parse_args().results)))
    except BenchmarkError as error:
        sys.exit(str(error))
