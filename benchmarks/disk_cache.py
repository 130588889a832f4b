"""What checking the disk cache adds to a warm start: python -m benchmarks.disk_cache [MODEL]"""

import statistics
import sys
from time import perf_counter

import gpt2kit
from gpt2kit.system.disk_cache import cache_folder, cached_arrays

ROUNDS = 7


def seconds_to_check(key: str) -> float:
    start = perf_counter()
    dict(cached_arrays(key, lambda: sys.exit(f"{key} was damaged: run this again")))
    return perf_counter() - start


def main(model: str = "124M") -> None:
    gpt2kit.load(model, "int8", device="cpu")  # opens the float32 weights and then the int8 ones
    files = sorted((cache_folder() / "weights").glob("*.bin"), key=lambda path: path.stat().st_mtime)
    for precision, path in zip(("float32", "int8"), files[-2:], strict=True):
        seconds = statistics.median(seconds_to_check(path.stem) for _ in range(ROUNDS))
        print(f"{precision}: {path.stat().st_size / 1e6:.0f} MB checked in {seconds * 1000:.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
