import argparse
import sys

import gpt2kit
from benchmarks import serving
from benchmarks.compare.environments import BenchmarkError, say
from benchmarks.serving.faults import faults
from benchmarks.serving.load import load
from benchmarks.serving.speed import inside, speed

RUNS = {"speed": speed, "load": load, "faults": faults, "inside": inside}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=serving.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=list(RUNS))
    parser.add_argument("--model", default="124M")
    parser.add_argument("--precision", nargs="+", default=["float32", "int8"])
    parser.add_argument("--rounds", type=int, default=5, help="of timings, or waves of load")
    parser.add_argument("--requests", type=int, default=2, help="load: from each client in each wave")
    parser.add_argument("--llama", metavar="PYTHON", help="speed: one that has llama-cpp-python[server]")
    parser.add_argument("--flash", action="store_true", help="speed: turn its flash attention on")
    options = parser.parse_args()
    if options.rounds < 3:
        parser.error("--rounds must be at least 3")
    try:
        results = [RUNS[options.what](options, each) for each in options.precision]
    except (BenchmarkError, gpt2kit.Error) as error:
        say(str(error))
        return 2
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
