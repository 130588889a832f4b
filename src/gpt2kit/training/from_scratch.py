"""A new model: its tokenizer, its starting weights, and a size and recipe that suit the data and machine.

Everything is chosen by rule and not by timing, so the same command on the same machine gives the same model.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import tokenizers
import torch

from gpt2kit.checkpoints import Checkpoint, use_tokenizer
from gpt2kit.checkpoints.tokenizer_files import TokenizerLoader
from gpt2kit.config import GPTConfig
from gpt2kit.errors import check_integer
from gpt2kit.model import GPTModel
from gpt2kit.tokenizer import END_OF_TEXT, Tokenizer, character_backend
from gpt2kit.training.examples import Dataset, steps_per_epoch
from gpt2kit.training.settings import SHAPE, Settings, flag

_DEFAULT_VOCAB_SIZE = 4096  # of a new BPE, when the user gives the model's shape
_SMALLEST_BPE = 257  # every byte, and the end token
_PADDING = range(1024)  # spare tokens that only round a vocabulary up, as nanoGPT's 50,304 does
# A width, a number of layers, and the fewest tokens that such a model should read in training. With fewer,
# a smaller model that reads more does better.
_SHAPES = ((64, 2, 0), (128, 4, 1.2e6), (192, 4, 1e7), (256, 6, 3e7), (384, 6, 1e8), (768, 12, 1e9))
_MOST_EPOCHS = 20  # after these, a model gains little from reading the same text again


def operations_budget(device: torch.device, threads: int) -> float:
    """The floating-point operations that one process does in a few minutes of training a small model."""
    return {"cuda": 1e15, "mps": 1e14}.get(device.type, 1e13 * threads**0.8)  # more threads gain less each


def choose_vocabulary(settings: Settings, n_bytes: int, budget: float) -> None:
    """The size of a new BPE, and the window. A token must occur often enough in the text to be learned."""
    if settings.tokenizer == "bpe":
        most = 4096 if budget < 1e14 else 16384  # beyond this, the head would be most of the work
        settings.fill_in(vocab_size=min(max(2 ** round(math.log2(2 * math.sqrt(n_bytes))), 512), most))
    if settings.task == "text":
        settings.fill_in(context_length=settings.sequence_length or (128 if budget < 1e14 else 256))


def choose_size(settings: Settings, config: GPTConfig, dataset: Dataset, budget: float) -> GPTConfig:
    """The largest model that can read enough tokens within the budget. It also sets the epochs."""
    n_tokens = sum(len(example.tokens) for example in dataset.train)
    budget *= min(max(1, math.sqrt(n_tokens / 5e5)), 4)  # a large corpus is worth a longer wait
    for width, layers, fewest_tokens in reversed(_SHAPES):
        config = replace(config, emb_dim=width, n_layers=layers, n_heads=width // 64)
        # A token costs 2 operations for each weight on the way forward, and 4 on the way back.
        epochs = min(budget / (6 * config.n_parameters * n_tokens), _MOST_EPOCHS)
        if epochs * n_tokens >= fewest_tokens:
            break
    settings.fill_in(emb_dim=width, n_layers=layers, epochs=None if settings.max_steps else _rounded(epochs))
    return config


def choose_training(settings: Settings, config: GPTConfig, dataset: Dataset) -> None:
    """The batch size, learning rate and weight decay of any new model."""
    if settings.task == "text":
        length = len(dataset.train[0].tokens)
        # Muon's own work does not depend on the batch, and is small beside that of 16 tokens for each unit
        # of width. A short text gets smaller batches, so that it still gives enough steps.
        tokens = min(16 * config.emb_dim, max(512, len(dataset.train) * length // 100))
        settings.fill_in(batch_size=max(1, tokens // length))
    rate = (1.28 if settings.optimizer == "muon" else 0.4) / max(config.emb_dim, 128)
    settings.fill_in(batch_size=16, learning_rate=_rounded(rate))
    # Decay makes the weights forget in 1 / (learning rate * weight decay) steps. If that is under an epoch,
    # the model cannot build up a memory of the text, and keeps only what holds throughout it.
    memory = 0.8 * steps_per_epoch(len(dataset.train), settings.batch_size)
    decay = min(max(1 / (rate * memory), 0.1), 2) if settings.optimizer == "muon" else 0.1
    settings.fill_in(weight_decay=_rounded(decay))


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")


def as_flags(settings: Settings) -> str:
    """What was chosen, spelled so that the user can give it again with a change."""
    names = (
        "tokenizer vocab_size n_layers emb_dim context_length batch_size epochs learning_rate weight_decay"
    )
    return " ".join(f"{flag(name)} {value}" for name in names.split() if (value := getattr(settings, name)))


@torch.no_grad()
def initialise_for_fast_learning(model: GPTModel) -> None:
    """Starting weights from which a small GPT-2 learns several times as fast as from OpenAI's.

    All of them are ordinary weights, which are then trained like any others.
    """
    config = model.config
    std = 2 / math.sqrt(config.emb_dim)  # large embeddings are not drowned by the blocks' first updates
    model.tok_emb.weight.normal_(std=std)
    # The head is the embedding too, so a token would begin by predicting itself. Mixed signs cancel that.
    model.final_norm.scale.fill_(0.5)[::2] *= -1
    for name, weight in model.trf_blocks.named_parameters():
        if name.endswith(("out_proj.weight", "ff.layers.2.weight")):
            weight.zero_()  # so each block begins by adding nothing
        elif weight.ndim == 2:
            weight.normal_(std=0.7 / math.sqrt(weight.shape[1]))
    if n_waves := min(config.head_dim // 2, config.emb_dim // 8, 16):
        _attend_to_recent_tokens(model, n_waves, std * math.sqrt(2))


def _attend_to_recent_tokens(model: GPTModel, n_waves: int, amplitude: float) -> None:
    """GPT-2 is slow to find out which positions are neighbours, so this builds that in.

    The first channels of position p hold sin(f * p) and cos(f * p), for several frequencies f. A head whose
    queries and keys copy those channels gives position p a score for position q of the sum of
    cos(f * (p - q)), which is highest where q is near p. Rotating the query moves that peak further back.
    """
    config, channels = model.config, slice(2 * n_waves)
    frequencies = 1.5 * (3 * config.context_length) ** (-torch.arange(n_waves) / n_waves)
    angles = torch.arange(config.context_length)[:, None] * frequencies
    model.pos_emb.weight.zero_()[:, channels] = amplitude * torch.cat([angles.sin(), angles.cos()], 1)
    model.tok_emb.weight[:, channels] = 0
    for number, attention in enumerate(model.attention_layers):
        # The first layer's heads look 1, 2, 3 and 4 tokens back. Later ones look 0 or 1 back, less sharply.
        gain = (0.6 if number else 1) * math.sqrt(16 / n_waves * math.sqrt(config.head_dim / 32))
        for head in range(config.n_heads):
            turn = frequencies * (head % 2 if number else 1 + head % 4)
            sin, cos = turn.sin().diag(), turn.cos().diag()
            rotation = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
            rows = slice(head * config.head_dim, head * config.head_dim + 2 * n_waves)
            attention.W_query.weight[rows, channels] = gain * rotation
            attention.W_key.weight[rows, channels] = gain * torch.eye(2 * n_waves)


def new_model(base: Checkpoint, texts: Iterable[str], settings: Settings) -> Checkpoint:
    """The base in the shape that the options ask for, without its weights. `texts` train its tokenizer."""
    shape = {name: value for name in (*SHAPE, "n_heads", "activation") if (value := getattr(settings, name))}
    if settings.emb_dim:
        shape = {"n_heads": max(1, settings.emb_dim // 64), "ff_dim": None, **shape}
    if settings.tokenizer:
        tokenizer = _train_tokenizer(texts, settings)
        base = use_tokenizer(replace(base, template=None, generation_config={}), tokenizer)
        shape["vocab_size"] = tokenizer.vocab_size
    elif not settings.vocab_size:
        shape["vocab_size"] = base.tokenizer.vocab_size if base.has_tokenizer else base.config.vocab_size
    elif base.has_tokenizer and settings.vocab_size - base.tokenizer.vocab_size not in _PADDING:
        # The data has some other tokenizer's ids, so the new model is saved without one.
        missing = TokenizerLoader(f"a model with --vocab-size {settings.vocab_size}", settings.vocab_size)
        base = replace(base, load_tokenizer=missing, generation_config={})
    return replace(base, config=replace(base.config, n_labels=0, **shape), tensors={}, pad_to=0)


def _train_tokenizer(texts: Iterable[str], settings: Settings) -> Tokenizer:
    """The tokens that `settings.tokenizer` asks for, and then the end token."""
    parts = (part for text in texts for part in text.split(END_OF_TEXT))
    if settings.tokenizer == "char":  # a token for each character, in Unicode's order
        characters = sorted(set(chain.from_iterable(parts)))
        backend = character_backend({char: number for number, char in enumerate(characters)})
    else:  # GPT-2's kind, a byte-level BPE, with merges learned from `texts`. Little text gives fewer tokens.
        size = settings.vocab_size or _DEFAULT_VOCAB_SIZE
        check_integer("vocab_size", size, _SMALLEST_BPE)
        bpe = tokenizers.ByteLevelBPETokenizer()
        bpe.train_from_iterator(parts, vocab_size=size - 1, min_frequency=2, show_progress=False)
        backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend)
