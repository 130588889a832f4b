"""CUDA kernels, written in Python and compiled by Triton. Importing any of them needs Triton."""

import os

import torch


def are_usable(device: torch.device) -> bool:
    """They need an NVIDIA card from Volta on, Triton 3.4, and a C compiler for Triton's own launcher."""
    is_turned_off = os.environ.get("GPT2KIT_CUDA_STEP", "").strip().lower() == "plain"
    if is_turned_off or not torch.version.cuda or _capability(device) < (7, 0):
        return False
    try:
        from triton.language.extra.cuda import gdc_wait  # noqa: F401
        from triton.runtime import driver

        return bool(driver.active.get_current_target())  # this runs the C compiler
    except Exception:  # a missing compiler, header and library each raise another kind
        return False


def overlap_options(device: torch.device) -> dict[str, bool]:
    """The options of a kernel that may start before the one ahead of it has ended, as it can from Hopper on.

    This is CUDA's programmatic dependent launch. A decode step's kernels are so short that starting one takes
    as long as running it. Such a kernel may read weights at once, but it must call `gdc_wait` before it reads
    another kernel's results or writes anything.
    """
    overlaps = _capability(device) >= (9, 0)
    return {"OVERLAPS": overlaps, "launch_pdl": overlaps}


def float32_products(device: torch.device) -> str:
    """How `tl.dot` should multiply float32, at float32's accuracy.

    Tensor cores take only 11 bits of each number. "tf32x3" splits the numbers in two, and adds up three
    products of the parts. That is faster only on the data-centre cards, whose capability ends in 0.
    """
    return "tf32x3" if _capability(device) in ((8, 0), (9, 0), (10, 0)) else "ieee"


def _capability(device: torch.device) -> tuple[int, int]:
    """Off CUDA, the kernels are in Triton's interpreter, which has no card's features."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
