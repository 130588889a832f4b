"""Models of the real shapes with random weights, for benchmarks that must run without a network."""

import dataclasses
from functools import partial

import tokenizers
import torch

from gpt2kit import GPTConfig
from gpt2kit.checkpoints import Checkpoint
from gpt2kit.tokenizer import END_OF_TEXT, Tokenizer

TINY = GPTConfig(vocab_size=512, context_length=192, emb_dim=32, n_heads=2, n_layers=2)


def made_up_tokenizer(vocab_size: int) -> Tokenizer:
    """Byte-level, like GPT-2's, so that decoding costs what it would."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"Ġw{i}" for i in range(vocab_size - len(letters) - 1)), END_OF_TEXT]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(backend)


def random_checkpoint(size: str, device: torch.device) -> Checkpoint:
    """Scaled so that every weight matters and logits spread as a trained model's do."""
    config = dataclasses.replace(TINY if size == "tiny" else GPTConfig.from_size(size), drop_rate=0.0)
    generator, tensors = torch.Generator(device).manual_seed(0), {}
    for name, shape in config.tensor_shapes().items():
        spread = (2 if name == "tok_emb.weight" else 1) / shape[-1] ** 0.5
        values = torch.randn(shape, generator=generator, device=device) * spread + name.endswith("scale")
        tensors[name] = values.cpu().numpy()
    return Checkpoint(size, "random", config, tensors, partial(made_up_tokenizer, config.vocab_size))
