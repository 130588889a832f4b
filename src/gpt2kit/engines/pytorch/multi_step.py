"""Several decode steps in a row, each fed the token that the device sampled in the one before.

The host queues them all and waits once, so its own work is spread over many tokens.
"""

from collections.abc import Sequence

import numpy as np

from gpt2kit.engines.protocol import MultiStepRun
from gpt2kit.engines.pytorch.cuda_graphs import DecodeGraphs
from gpt2kit.engines.pytorch.kv_cache import Indices
from gpt2kit.engines.pytorch.passes import plan_steps
from gpt2kit.engines.pytorch.reductions import to_device
from gpt2kit.engines.pytorch.triton_kernels.sampling import sample


def decode_steps(graphs: DecodeGraphs, runs: Sequence[MultiStepRun], vocabulary: int) -> Indices:
    """The sampled tokens, [runs, steps]. A run with fewer steps than another ends in padding."""
    network = graphs.network
    model = network.model
    plan = plan_steps(runs)
    rows, steps, _ = plan.shape
    shape = network.padded_shape(plan.shape._replace(time=1))
    keys = np.zeros((steps, rows), np.int64)
    for row, run in enumerate(runs):
        keys[: len(run.keys), row] = run.keys
    rules = np.array([(run.temperature, run.top_k, run.top_p, run.min_p) for run in runs], np.float32)

    device = network.device
    inputs = to_device(np.stack([plan.at(step).packed(shape) for step in range(steps)]), device)
    device_rules = to_device(rules, device)
    device_keys = to_device(keys, device)
    sampled = device_keys.new_empty(steps, rows)
    for step in range(steps):
        if step:  # the tokens come first in a step's inputs. After -1, which is no token, any will do
            inputs[step, :rows] = sampled[step - 1].clamp(min=0)
        x = graphs.replay(inputs[step], shape)[:rows]
        logits = model.out_head(model.final_norm(x))[:, :vocabulary]
        sample(logits, device_rules, device_keys[step], out=sampled[step])
    return sampled.cpu().numpy().T
