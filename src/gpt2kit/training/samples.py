"""The text that a model writes at each evaluation, so that people can watch it learn."""

from textwrap import indent

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.engines.pytorch import TorchEngine
from gpt2kit.errors import ArgumentError
from gpt2kit.generation.chat import ChatTemplate
from gpt2kit.language_model import LanguageModel
from gpt2kit.system.terminal import escape
from gpt2kit.training.examples import Dataset
from gpt2kit.training.settings import Settings

_OPENING_TOKENS = 8
_TEXT_TEMPERATURE = 0.8  # greedy text repeats itself; an answer is taken greedily, as `generate` takes it


def sample_prompt(dataset: Dataset, base: Checkpoint, settings: Settings) -> list[int] | None:
    """The ids that every sample starts from, or None if there are to be no samples."""
    if settings.task == "classify" or not settings.sample_tokens:
        return None
    if settings.sample_prompt is None:
        if not base.has_tokenizer:
            return None
        tokens, targets = (dataset.held_out or dataset.train)[0]
        if settings.task == "instruct":
            return tokens[: len(tokens) - len(targets) + 1].tolist()
        opening = base.tokenizer.decode(tokens[:_OPENING_TOKENS]).strip("\ufffd")  # less any half characters
        return base.tokenizer.encode(opening) or tokens[:1].tolist()
    try:
        if settings.task == "text":
            ids = base.tokenizer.encode_prompt(settings.sample_prompt)
        else:
            question = [{"role": "user", "content": settings.sample_prompt}]
            ids = base.tokenizer.encode(ChatTemplate.of(base).render(question))
    except ArgumentError as error:
        raise ArgumentError(f"--sample-prompt: {error}") from None
    window = base.config.context_length
    if not 0 < len(ids) <= window:
        raise ArgumentError(f"--sample-prompt has {len(ids):,} tokens: give from 1 to {window:,}")
    return ids


def write_sample(checkpoint: Checkpoint, prompt: list[int], settings: Settings) -> dict[str, str]:
    """The `prompt` and the `sample` that follows it, as `metrics.jsonl` keeps them.

    It runs on the CPU, where the checkpoint shares the weights in training, and takes none of a GPU's memory.
    The seed is the same each time, so only the weights make two samples differ.
    """
    lm = LanguageModel(checkpoint, TorchEngine(checkpoint, copy=False), draft=False)
    temperature = _TEXT_TEMPERATURE if settings.task == "text" else 0
    completion = lm.generate(prompt, settings.sample_tokens, temperature=temperature, seed=settings.seed)
    return {"prompt": lm.tokenizer.decode(prompt), "sample": completion.text}


def quoted(text: str) -> str:
    """For the log: set off from the news, with nothing that a terminal would obey."""
    return indent(escape(text.rstrip(), keep="\n"), "  | ", lambda line: True) or "  |"
