from gpt2kit.checkpoints.formats.state_dicts import *  # noqa: F403
