"""CUDA kernels, written in Python and compiled by Triton. Importing any of them needs Triton."""

import os

import torch


def are_usable(device: torch.device) -> bool:
    """They need an NVIDIA card from Volta on, Triton 3, and a C compiler for Triton's own launcher."""
    is_turned_off = os.environ.get("GPT2KIT_CUDA_STEP", "").strip().lower() == "plain"
    is_nvidia = device.type == "cuda" and torch.version.cuda
    if is_turned_off or not is_nvidia or torch.cuda.get_device_capability(device) < (7, 0):
        return False
    try:
        from triton.runtime import driver

        return bool(driver.active.get_current_target())  # this runs the C compiler
    except Exception:  # a missing Triton, compiler, header and library each raise another kind
        return False
