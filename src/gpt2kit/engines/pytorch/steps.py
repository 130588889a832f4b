"""Which of three ways the decode step runs. `docs/gpu.md` compares them."""

import os
from importlib.util import find_spec

import torch

from gpt2kit.errors import ArgumentError

SETTING = "GPT2KIT_CUDA_STEP"
STEPS = ("plain", "graphs", "fused")


def chosen_step(device: torch.device, step: str | None) -> str:
    """Which of `STEPS` to take: `step`, or else what the environment variable asks of a CUDA device."""
    if step is None:
        step = (os.environ.get(SETTING, "").strip().lower() if device.type == "cuda" else "") or "plain"
    if step not in STEPS:
        raise ArgumentError(f"{SETTING} must be one of {', '.join(STEPS)}, not {step!r}")
    if step == "fused" and find_spec("triton") is None:
        raise ArgumentError(f"{SETTING}=fused needs Triton: install it, or set {SETTING}=graphs")
    return step
