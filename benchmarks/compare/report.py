"""Print the Markdown tables of saved results."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks.compare.environments import BenchmarkError
from benchmarks.compare.results import Results, Runs, classes_of, is_single, leaders, read_results, typical
from benchmarks.compare.runtimes import OUR_FLOAT32, OUR_INT8, OURS, REFERENCE
from benchmarks.compare.workloads import ROWS

TARGET_SHARES = {"124M": 1.0, "355M": 0.9}  # of each row's target; other models have none
BASELINES = ((OUR_FLOAT32, "llama-F32", 1), (OUR_FLOAT32, REFERENCE, 3), (OUR_INT8, "llama-Q8_0", 1.5))
COMMAND_TIME_LIMITS = {"llama-F32": 1.5, REFERENCE: 0.2}  # on 124M, as shares of the peer's time
COMMAND_MEGABYTES = {OUR_FLOAT32: 900, OUR_INT8: 400}


def _table(header: list[str], lines: Iterable[list[str]]) -> str:
    body = list(lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body] if body)


def _mark(*cells: Runs) -> str:
    return "†" if any(map(is_single, cells)) else ""


def _verdict(target: str, met: bool) -> str:
    return f"{target}, {'met' if met else '**missed**'}"


def timed_rows(results: Results) -> dict[str, dict[str, Runs]]:
    return {key: results["rows"][key] for key in ROWS if key in results["rows"]}


def rate(key: str, runs: Runs) -> float:
    return ROWS[key].counted_tokens / typical(runs)


def speed_table(results: Results) -> str:
    rows = timed_rows(results)

    def cell(key: str, name: str) -> str:
        return f"{rate(key, runs):,.0f}{_mark(runs)}" if (runs := rows[key].get(name)) else ""

    return _table(
        ["tokens a second", "class", *(ROWS[key].title for key in rows)],
        (
            [name, kind, *(cell(key, name) for key in rows)]
            for name, kind in classes_of(results).items()
            if rows
        ),
    )


def _ratio(runs: dict[str, Runs], ours: str, peer: str, target: float | None) -> list[str]:
    ratio = typical(runs[peer]) / typical(runs[ours])
    verdict = _verdict(f"{target:.3g}x", ratio >= target) if target else ""
    return [ours, peer, f"{ratio:.2f}x{_mark(runs[ours], runs[peer])}", verdict]


def ratio_table(results: Results) -> str:
    classes, lines = classes_of(results), []
    # With AVX-512 off, the target is to lead.
    native, share = results["isa"] == "native", TARGET_SHARES.get(results["model"], 0)
    for key, runs in timed_rows(results).items():
        seconds = {name: typical(runs[name]) for name in runs}
        for ours, target in zip(OURS, ROWS[key].targets, strict=True):
            if ours in runs and (peers := leaders(seconds, classes, ours)):
                lines.append(
                    [ROWS[key].title, *_ratio(runs, ours, peers[0], target * share if native else 1)]
                )
    return _table(["work", "runtime", "fastest peer of its class", "ratio", "target"], lines)


def baseline_table(results: Results) -> str:
    runs, lines = results["rows"].get("generate", {}), []
    for ours, peer, target in BASELINES:
        variants = [name for name in (peer, f"{peer}-flash") if name in runs]
        if ours in runs and variants:
            fastest = min(variants, key=lambda name: typical(runs[name]))
            lines.append(_ratio(runs, ours, fastest, target))
    return _table([ROWS["generate"].title, "against", "ratio", "target"], lines)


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
    tables = [table(results) for table in (speed_table, ratio_table, baseline_table, command_table)]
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
