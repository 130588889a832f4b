"""Generation and scoring on torch's fake CUDA tensors, which have a device and a shape but no values.

An operation that mixes them with CPU tensors fails here as it would on a GPU.
"""

from types import SimpleNamespace

import pytest
import torch
from fake_cuda import CUDA, MadeUpValues, needs_fake_cuda, pretend_a_card
from torch._subclasses.fake_tensor import FakeTensorMode

from gpt2kit import LanguageModel, textbook
from gpt2kit.backends.pytorch import backend as engine_module
from gpt2kit.backends.pytorch import paged_model
from gpt2kit.backends.pytorch.backend import TorchBackend
from gpt2kit.backends.pytorch.live_module import LiveModuleBackend
from gpt2kit.checkpoints import open_checkpoint
from gpt2kit.engine.scheduler import Engine
from gpt2kit.modules import build_model

pytestmark = needs_fake_cuda


def move(module, target):
    """In place of `Module.to`, which cannot swap fake parameters."""
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            setattr(layer, name, torch.nn.Parameter(parameter.detach().to(target), requires_grad=False))
    return module


@pytest.fixture
def fake(tiny_folder, monkeypatch):
    checkpoint = open_checkpoint(tiny_folder)
    module = build_model(checkpoint)
    monkeypatch.setattr(torch.nn.Module, "to", move)
    monkeypatch.setattr(engine_module, "free_memory", lambda device: 2**33)
    pretend_a_card(monkeypatch)
    with FakeTensorMode(allow_non_fake_inputs=True), MadeUpValues() as values:
        yield SimpleNamespace(checkpoint=checkpoint, module=module, values=values)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_every_call_keeps_its_tensors_on_the_device(fake, precision):
    lm = LanguageModel(fake.checkpoint, Engine(TorchBackend(fake.checkpoint, precision, CUDA)))
    prompts = [[*range(40), last] for last in (1, 2)]  # they share a page, and part of another
    for options in ({"top_k": 5, "seed": 0}, {"repetition_penalty": 1.2, "logprobs": 2}, {"num_beams": 2}):
        done = lm.generate(prompts, 2, ignore_eos=True, **options)
        assert [len(completion.tokens) for completion in done] == [2, 2]
    assert len(lm.score("One two three.").logprobs) == 3
    assert lm.embed(["One two.", "Three."]).shape == (2, 48)


def test_a_greedy_step_copies_back_once(fake):
    lm = LanguageModel(fake.checkpoint, Engine(TorchBackend(fake.checkpoint, device=CUDA)), draft=False)
    lm.generate([[1, 2, 3], [4, 5, 6]], 3, ignore_eos=True)
    assert fake.values.copies_back == 3


@pytest.mark.parametrize("module_device", ["cpu", CUDA])
def test_a_hooked_module_runs_where_it_is(fake, module_device):
    module, vector = fake.module.to(module_device), torch.ones(48, device=module_device)
    module.trf_blocks[0].register_forward_hook(lambda _, __, x: x + vector)
    lm = LanguageModel(fake.checkpoint, Engine(LiveModuleBackend(module, fake.checkpoint, "float32", CUDA)))
    assert len(lm.generate([1, 2, 3], 2, ignore_eos=True).tokens) == 2
    assert len(lm.score("One two three.").logprobs) == 3


def test_the_books_loop_stays_on_the_device(fake):
    model, prompt = (
        fake.module.to(CUDA),
        torch.zeros(2, 3, dtype=torch.long, device=CUDA),
    )
    tokens = textbook.generate(model, prompt, 2, 64, temperature=0.8, top_k=5)
    assert (tokens.shape, tokens.is_cuda) == ((2, 5), True)


def test_a_tensor_left_on_the_host_is_caught(fake, monkeypatch):
    monkeypatch.setattr(paged_model, "to_device", lambda array, device: torch.from_numpy(array))
    lm = LanguageModel(fake.checkpoint, Engine(TorchBackend(fake.checkpoint, device=CUDA)))
    with pytest.raises(RuntimeError, match="device"):
        lm.score("One two three.")
