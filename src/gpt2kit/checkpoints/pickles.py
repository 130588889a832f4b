from gpt2kit.checkpoints.formats.pickles import *  # noqa: F403
