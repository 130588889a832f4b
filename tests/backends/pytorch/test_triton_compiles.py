"""Triton's interpreter accepts code that its compiler does not, so the kernels are also built for a card."""

import pytest
from support import run_python

pytest.importorskip("triton")

COMPILE = """
import sys, torch, triton, types
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

major, minor, shared_bytes = map(int, sys.argv[1:])
card = types.SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
)
triton.runtime.driver.set_active(card)

def compile_only(kernel, *arguments, warmup, launch=JITFunction.run, **options):
    compiled = launch(kernel, *arguments, warmup=True, **options)
    assert compiled.asm["cubin"] and compiled.metadata.shared <= shared_bytes
    print(kernel.fn.__name__)

JITFunction.run = compile_only

import gpt2kit
from gpt2kit.backends.pytorch import triton_kernels
from gpt2kit.backends.pytorch.fused import FusedModel, PassShape
from gpt2kit.backends.pytorch.triton_kernels.sampling import sample

triton_kernels._capability = lambda device: (major, minor)
dtype, activation = (torch.bfloat16, "gelu_tanh") if major >= 8 else (torch.float32, "gelu")
model = gpt2kit.GPTModel(gpt2kit.GPTConfig(50257, 64, 768, 12, 1, activation=activation))
fused = FusedModel(model, dtype, torch.device("cpu"))
for rows in (1, 16):
    logits = fused.logits(fused.decode(torch.zeros(5 * rows).long(), PassShape(rows, 1, 2)))
fused.softmax(fused.logits(torch.zeros(256, 768)))
sample(logits, torch.zeros(1, 4), torch.zeros(1).long(), torch.zeros(1).long())
"""


@pytest.mark.parametrize("card", [(7, 5, 64 * 1024), (9, 0, 227 * 1024)], ids=["T4", "H100"])
def test_every_kernel_compiles_and_fits_the_shared_memory(tmp_path, card):
    compiled = run_python("-c", COMPILE, *map(str, card), TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    assert set(compiled.split()) == {"_linear", "_norm", "_attend", "_sample", "_softmax"}
