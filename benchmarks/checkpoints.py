"""Reading OpenAI's checkpoint against TensorFlow, and generate_text_simple against the book's.

    python benchmarks/checkpoints.py read models/124M --tensorflow tf/bin/python
    python benchmarks/checkpoints.py generate

`read` needs OpenAI's files and an interpreter that has TensorFlow; `generate` needs llms-from-scratch.
Peak memory is read from /proc, so `read` runs on Linux.
"""

import argparse
import statistics
import subprocess
import sys
import time

PEAK = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
OURS = """
import json, sys
from gpt2kit.textbook import latest_checkpoint, load_gpt2_params_from_tf_ckpt
settings = json.load(open(sys.argv[1] + "/hparams.json"))
params = load_gpt2_params_from_tf_ckpt(latest_checkpoint(sys.argv[1]), settings)
"""
# One reader for all the tensors, which is faster than the book's reader per tensor.
TENSORFLOW = """
import sys
import tensorflow as tf
reader = tf.train.load_checkpoint(sys.argv[1])
params = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
"""


def take_turns(contenders, rounds, warm_up):
    """The median seconds of each, and what it last returned."""
    seconds, results = {name: [] for name in contenders}, {}
    for _ in range(warm_up + rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            results[name] = run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}, results


def read(arguments):
    def process(python, code):
        command = [python, "-c", code + PEAK, arguments.folder]
        return lambda: int(subprocess.run(command, capture_output=True, check=True).stdout) * 1024

    contenders = {
        "bare Python": process(sys.executable, ""),
        "gpt2kit": process(sys.executable, OURS),
        "TensorFlow": process(arguments.tensorflow, TENSORFLOW),
    }
    seconds, peaks = take_turns(contenders, arguments.rounds, warm_up=1)
    for name in contenders:
        print(f"{name:12} {seconds[name]:6.2f} s {peaks[name] / 1e6:6.0f} MB")
    print(f"{seconds['TensorFlow'] / seconds['gpt2kit']:.1f}x")


def generate(arguments):
    from llms_from_scratch import ch04

    from gpt2kit import textbook
    from gpt2kit.checkpoints.formats.state_dicts import textbook_config

    ours = textbook.GPTModel.from_pretrained("124M")
    theirs = ch04.GPTModel(textbook_config(ours.config)).eval()
    theirs.load_state_dict(theirs.state_dict() | ours.state_dict())
    prompt = textbook.text_to_token_ids("Every effort moves you", textbook.gpt_tokenizer())

    def contenders(count):
        return {
            "gpt2kit": lambda: textbook.generate_text_simple(ours, prompt, count, 1024),
            "the book": lambda: ch04.generate_text_simple(theirs, prompt, count, 1024),
        }

    take_turns(contenders(2), rounds=1, warm_up=0)
    seconds, tokens = take_turns(contenders(128), arguments.rounds, warm_up=0)
    for name in seconds:
        print(f"{name:12} {seconds[name]:6.2f} s")
    same = tokens["gpt2kit"].equal(tokens["the book"])
    print(f"{seconds['the book'] / seconds['gpt2kit']:.1f}x, {'the same' if same else 'DIFFERENT'} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["read", "generate"])
    parser.add_argument("folder", nargs="?", default="models/124M")
    parser.add_argument("--tensorflow", default=sys.executable, help="an interpreter that has TensorFlow")
    parser.add_argument("--rounds", type=int, default=5)
    parsed = parser.parse_args()
    (read if parsed.what == "read" else generate)(parsed)
