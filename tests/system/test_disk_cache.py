import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_python, save_tiny_model

import gpt2kit
from gpt2kit.system.disk_cache import cache_folder, cached_arrays

NUMBERS = np.arange(1000, dtype=np.float32).reshape(10, 100).T


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPT2KIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "weights"


def fetch(key):
    """Checks the arrays, and gives whether they had to be built."""
    builds = []
    arrays = cached_arrays(
        key, lambda: builds.append(1) or [("odd", np.ones(3, np.int8)), ("numbers", NUMBERS)]
    )
    np.testing.assert_array_equal(arrays["numbers"].view(np.float32), NUMBERS.ravel())
    assert arrays["numbers"].ctypes.data % 64 == 0
    return bool(builds)


def test_arrays_are_built_once(folder):
    assert [fetch("a"), fetch("a"), fetch("b"), fetch(None), fetch(None)] == [True, False, True, True, True]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:2000], lambda b: bytes(len(b)), lambda b: b[64:]]
)
def test_a_damaged_file_is_rebuilt(folder, damage):
    fetch("a")
    (folder / "a.bin").write_bytes(damage((folder / "a.bin").read_bytes()))
    assert [fetch("a"), fetch("a")] == [True, False]


def test_the_least_recently_used_goes_first(folder, monkeypatch):
    monkeypatch.setenv("GPT2KIT_CACHE_GB", "10e-6")
    for age, key in enumerate("ab"):
        fetch(key)
        os.utime(folder / f"{key}.bin", (age, age))
    fetch("a")
    fetch("c")
    assert sorted(path.stem for path in folder.glob("*.bin")) == ["a", "c"]
    monkeypatch.setenv("GPT2KIT_CACHE_GB", "1e-6")
    assert fetch("too large")
    assert sorted(path.stem for path in folder.glob("*.bin")) == ["a", "c"]
    monkeypatch.setenv("GPT2KIT_CACHE_GB", "lots")
    with pytest.raises(gpt2kit.Error, match="GPT2KIT_CACHE_GB"):
        fetch("d")


def test_a_folder_that_cannot_be_written_is_not_needed(folder):
    folder.parent.write_text("a file in the way")
    assert fetch("a")


BUILD = """
import os, sys, time, numpy
from gpt2kit.system.disk_cache import cached_arrays
def build():
    yield "first", numpy.ones(10**5)
    print("built", flush=True)
    os._exit(9) if sys.argv[1] == "die" else time.sleep(0.5)
    yield "second", numpy.ones(5)
assert cached_arrays("a", build)["second"].size == 40
"""


def test_a_kill_and_then_two_processes_at_once(folder):
    assert subprocess.run([sys.executable, "-c", BUILD, "die"]).returncode == 9
    with ThreadPoolExecutor() as pool:
        assert "".join(pool.map(lambda _: run_python("-c", BUILD, "live"), range(2))).count("built") == 1
    assert {path.name for path in folder.iterdir()} <= {"a.bin", "lock"}


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_changed_source_is_noticed(tmp_path, precision):
    first = gpt2kit.load(save_tiny_model(tmp_path, seed=1), precision).logits([1, 2])
    second = gpt2kit.load(save_tiny_model(tmp_path, seed=2), precision).logits([1, 2])
    assert np.abs(first - second).max() > 1


OFFLINE = """
import sys, numba.core.caching, filelock, gpt2kit
def refuse(*_, **__):
    raise PermissionError("read-only")
numba.core.caching._CacheLocator.ensure_cache_path = filelock.FileLock = refuse
lm = gpt2kit.load(sys.argv[1], "int8")
print(lm.generate("Hello", 9).tokens)
from gpt2kit.kernels.thread_pool import _work
print(len(_work.stats.cache_hits), "/cache/weights/" in open("/proc/self/maps").read())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_warmed_cache_moves_and_serves_read_only_and_on_another_processor(tiny_folder, tmp_path):
    tokens = gpt2kit.load(tiny_folder, "int8").generate("Hello", 9).tokens
    shutil.copytree(cache_folder() / "kernels", tmp_path / "cache" / "kernels")
    warm = "import sys, gpt2kit; gpt2kit.load(sys.argv[1], 'int8').generate('Hello', 9)"
    run_python("-c", warm, tiny_folder, GPT2KIT_CACHE=tmp_path / "cache")
    assert run_python("-c", OFFLINE, tiny_folder, GPT2KIT_CACHE=tmp_path / "cache") == f"{tokens}\n1 True\n"
    shutil.rmtree(tmp_path / "cache" / "kernels")
    other = run_python("-c", OFFLINE, tiny_folder, GPT2KIT_CACHE=tmp_path / "cache", NUMBA_CPU_NAME="generic")
    assert other == f"{tokens}\n0 True\n"
