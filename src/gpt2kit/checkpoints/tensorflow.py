from gpt2kit.checkpoints.formats.tensorflow import *  # noqa: F403
