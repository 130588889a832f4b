"""The engine that runs `GPTModel` itself: on CUDA, on Apple's MPS, or on the CPU."""

from gpt2kit.engines.pytorch.engine import TorchEngine

__all__ = ["TorchEngine"]
