"""Triton's interpreter accepts code that its compiler does not, so the kernels are also built for a card."""

import pytest
from support import run_python

pytest.importorskip("triton")

COMPILE = """
import sys, torch, triton, types
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

card = types.SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
)
triton.runtime.driver.set_active(card)

def compile_only(kernel, *arguments, warmup, launch=JITFunction.run, **options):
    compiled = launch(kernel, *arguments, warmup=True, **options)
    assert compiled.asm["cubin"] and compiled.metadata.shared <= 64 * 1024  # all that a T4 has
    print(kernel.fn.__name__)

JITFunction.run = compile_only

import gpt2kit
from gpt2kit.backends.pytorch.fused import FusedModel, PassShape
from gpt2kit.backends.pytorch.triton_kernels.sampling import sample

for dtype, activation in ((torch.bfloat16, "gelu_tanh"), (torch.float32, "gelu"), (torch.float32, "relu")):
    if dtype == torch.bfloat16 and sys.argv[1] == "75":  # which has none
        dtype = torch.float32
    model = gpt2kit.GPTModel(gpt2kit.GPTConfig(9, 64, 768, 12, 1, activation=activation))
    FusedModel(model, dtype, torch.device("cpu")).decode(torch.zeros(5).long(), PassShape(1, 1, 2))
sample(torch.zeros(1, 50257), torch.zeros(1, 4), torch.zeros(1).long(), torch.zeros(1).long())
"""


@pytest.mark.parametrize("card", ["75", "80"], ids=["T4", "A100"])
def test_every_kernel_compiles_and_fits_the_shared_memory(tmp_path, card):
    compiled = run_python("-c", COMPILE, card, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    assert set(compiled.split()) == {"_matvec", "_store", "_attend", "_sample"}
