from gpt2kit.checkpoints.tokenizer_files import *  # noqa: F403
