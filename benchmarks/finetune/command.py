"""`gpt2kit finetune` as a user runs it, timed from start to exit."""

import json
import subprocess
import sys

from benchmarks.compare import stopwatch


def run_finetune(*arguments: object) -> dict:
    command = [sys.executable, "-m", "gpt2kit", "finetune", *map(str, arguments), "--device", "cpu", "--json"]
    done = subprocess.run([sys.executable, stopwatch.__file__, *command], stdout=subprocess.PIPE, check=True)
    measured = json.loads(done.stdout)
    return json.loads(measured["text"]) | {
        "command_seconds": round(measured["seconds"], 1),
        "peak_gb": round(measured["peak_bytes"] / 1e9, 3),
    }
