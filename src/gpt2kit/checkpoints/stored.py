from gpt2kit.checkpoints.formats.safetensors import *  # noqa: F403
from gpt2kit.checkpoints.tensors import *  # noqa: F403
