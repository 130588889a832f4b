"""What opening 124M costs a command: each step in a new process, as the median of several.

python benchmarks/loading.py
"""

import argparse
import statistics
import subprocess
import sys

SETUP = """
import time
from gpt2kit.checkpoints import head_count, open_checkpoint
checkpoint = open_checkpoint("124M")
"""
# Each step's preparation, and then what is timed
STEPS = {
    "fingerprint, remembered": ("", "checkpoint.fingerprint"),
    "fingerprint, all bytes hashed": (
        "import os, tempfile; new = tempfile.TemporaryDirectory(); os.environ['GPT2KIT_CACHE'] = new.name",
        "checkpoint.fingerprint",
    ),
    "tokenizer": ("", "checkpoint.tokenizer"),
    "head count check, first time": (
        "",
        "head_count.losses_by_head_count(checkpoint.config, checkpoint.tensors, [24, 16, 12, 8, 6, 4, 3])",
    ),
    "huggingface_hub's cache look-up (not used)": ("", "from huggingface_hub import try_to_load_from_cache"),
}


def seconds(preparation, step):
    code = f"{SETUP}{preparation}\nstart = time.perf_counter()\n{step}\nprint(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    seconds(*STEPS["fingerprint, remembered"])
    for name, step in STEPS.items():
        print(f"{name:44}{1000 * statistics.median(seconds(*step) for _ in range(rounds)):8.0f} ms")
