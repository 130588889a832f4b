"""The engine that runs `GPTModel` itself: on CUDA, on Apple's MPS, or on the CPU."""

from gpt2kit.engines.pytorch.engine import TorchEngine
from gpt2kit.engines.pytorch.live_module import LiveModuleEngine

__all__ = ["LiveModuleEngine", "TorchEngine"]
