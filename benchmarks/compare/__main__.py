"""Set up the peers, measure them beside gpt2kit, and print Markdown tables."""

import argparse
import platform
import signal
import sys
from contextlib import closing
from datetime import datetime
from fnmatch import fnmatch
from pathlib import Path

import psutil
from platformdirs import user_cache_path
from tokenizers import Tokenizer

from benchmarks.compare.conversion import ModelFiles
from benchmarks.compare.environments import ISAS, BenchmarkError, isa_variables, say
from benchmarks.compare.quality import assess
from benchmarks.compare.report import NAMED_TARGETS, markdown
from benchmarks.compare.results import (
    EXACT,
    FORMAT_VERSION,
    Results,
    classes_of,
    contenders,
    read_results,
    typical,
    write_json,
)
from benchmarks.compare.runtimes import OUR_INT8, Runtime, all_runtimes, library_of
from benchmarks.compare.timing import (
    COMMAND_RUNTIMES,
    STAY_IN,
    command_turns,
    hellaswag_turns,
    row_turns,
    take_turns,
)
from benchmarks.compare.workers import Pool
from benchmarks.compare.workloads import ROWS, Corpus, find_prose
from gpt2kit.config import SIZES


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add, rows = parser.add_argument, [*ROWS, "command"]
    cores = len(psutil.Process().cpu_affinity()) if sys.platform == "linux" else psutil.cpu_count()
    add("--model", "-m", default="124M", choices=[*SIZES, "distilgpt2"])
    add("--isa", default="native", choices=ISAS, help="avx2 turns AVX-512 off in every runtime")
    add("--threads", type=positive, default=min(cores, psutil.cpu_count(logical=False) or cores))
    add("--rounds", type=positive, default=5, help="after the warm-up (default: 5)")
    add("--rows", nargs="*", choices=rows, default=rows, help="with none, only set up and measure quality")
    names = ", ".join(all_runtimes("native"))
    add("--runtimes", nargs="+", default=["*"], metavar="PATTERN", help=f"such as 'llama*', of: {names}")
    add("--repeat-all", action="store_true", help="keep peers that are far behind in every round")
    add("--leaders-from", type=Path, metavar="JSON", help="skip peers that were far behind in these results")
    add("--seed", type=int, default=0, help="chooses the prompts")
    add("--cache", type=Path, default=user_cache_path("gpt2kit-benchmarks"), help="default: %(default)s")
    add("--out", type=Path, metavar="JSON", help="for the raw results (default: a new file in the cache)")
    return parser.parse_args()


def choose_runtimes(patterns: list[str], isa: str) -> dict[str, Runtime]:
    runtimes, chosen = all_runtimes(isa), set()
    for pattern in patterns:
        if not (matches := {name for name in runtimes if fnmatch(name.lower(), pattern.lower())}):
            raise BenchmarkError(f"no runtime matches {pattern!r}: the runtimes are {', '.join(runtimes)}")
        chosen |= matches
    return {name: runtime for name, runtime in runtimes.items() if name in chosen}


def entrants(key: str, classes: dict[str, str], earlier: Results | None) -> list[str]:
    """The runtimes that a row is for, less peers whose earlier speed is far behind their class's."""
    row = ROWS[key]
    peers = {name for name in classes if library_of(name) in row.libraries}
    if OUR_INT8 not in row.targets:
        peers = {name for name in peers if classes[name] == EXACT}
    if earlier:
        seconds = {name: typical(runs) for name, runs in earlier["rows"].get(key, {}).items()}
        named = {peer for target in NAMED_TARGETS if target.row == key for peer in target.peers}
        peers -= set(seconds) - contenders(seconds, classes, STAY_IN[-1]) - named
    return [name for name in classes if name in row.targets or name in peers]


def processor() -> str:
    information = Path("/proc/cpuinfo")
    lines = information.read_text().splitlines() if information.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def compare(options: argparse.Namespace) -> Results:
    now, cache = datetime.now(), options.cache.expanduser().resolve()
    out = options.out or cache / "results" / f"{options.model}-{options.isa}-{now:%Y%m%d-%H%M%S}.json"
    if out.exists():
        raise BenchmarkError(f"{out} exists: remove it, or choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    runtimes = choose_runtimes(options.runtimes, options.isa)
    earlier = read_results(options.leaders_from) if options.leaders_from else None
    isa_variables(options.isa)  # refuses an impossible choice before anything is built
    prose_name, prose = find_prose()
    files = ModelFiles(options.model, cache)
    corpus = Corpus(Tokenizer.from_file(str(files.original / "tokenizer.json")), prose, options.seed)
    results: Results = {
        "format_version": FORMAT_VERSION,
        **{name: getattr(options, name) for name in ("model", "isa", "threads", "rounds", "seed")},
        "date": f"{now:%Y-%m-%d}",
        "processor": processor(),
        "prose": prose_name,
        "runtimes": {},
        "rows": {},
    }
    with closing(Pool(files, options.isa, options.threads)) as pool:
        for runtime in runtimes.values():
            pool.prepare(runtime)
        windows = corpus.quality_windows()
        for name, runtime in runtimes.items():
            results["runtimes"][name] = assess(pool, runtime, windows)
        classes = classes_of(results)
        write_json(out, results)
        say(f"Saving results, row by row, in {out}")

        for row in options.rows:
            if row == "command":
                say("a whole command")
                pool.close()
                names = [name for name in COMMAND_RUNTIMES if name in runtimes]
                runs = take_turns(names, command_turns(runtimes, pool, corpus), options.rounds, None)
            else:
                say(ROWS[row].title)
                if row == "hellaswag":
                    turns = hellaswag_turns(runtimes, pool)
                else:
                    turns = row_turns(ROWS[row], runtimes, pool, corpus)
                names = entrants(row, classes, earlier)
                runs = take_turns(names, turns, options.rounds, None if options.repeat_all else classes)
            results["rows"][row] = runs
            write_json(out, results)
    return results


def main() -> None:
    options = parse_options()
    if sys.platform == "win32":
        sys.exit("the comparison needs Linux or macOS: on Windows, run it under WSL")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no suspended worker is left behind
    try:
        print(markdown(compare(options)))
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
