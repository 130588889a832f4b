"""What the rows of a model's head stand for: tokens, or a classifier's labels."""

from typing import Any

import torch
from torch import Tensor

from gpt2kit.checkpoints import Checkpoint
from gpt2kit.classifier import label_scores
from gpt2kit.errors import ArgumentError, check_integer
from gpt2kit.system.terminal import escape, token_label


class Outputs:
    """Names a model's outputs, and finds one by its name. With no tokenizer, a token goes by its id."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.n_tokens = checkpoint.config.vocab_size
        if checkpoint.has_tokenizer:  # ids past the tokenizer's only pad the model's table
            self.n_tokens = min(self.n_tokens, checkpoint.tokenizer.vocab_size)
        self.count = checkpoint.config.n_labels or self.n_tokens

    def probabilities(self, logits: Tensor) -> Tensor:
        """A softmax over the last axis; for a classifier, the scores that `gpt2kit classify` gives."""
        if self.checkpoint.config.n_labels:
            return torch.from_numpy(label_scores(logits.cpu().numpy(), self.checkpoint)).to(logits)
        return logits.softmax(-1)

    def token_label(self, token: int) -> str:
        """A token as people read it."""
        if self.checkpoint.has_tokenizer and token < self.n_tokens:
            return token_label(self.checkpoint.tokenizer.token_bytes(token))
        return f"[{token}]"

    def label(self, output: int) -> str:
        """An output as people read it."""
        if self.checkpoint.config.n_labels:
            return escape(self.checkpoint.labels[output])
        return self.token_label(output)

    def find_all(self, wanted: Any) -> list[int]:
        """`find` for one output, or for each in a list, array or tensor."""
        wanted = wanted.tolist() if hasattr(wanted, "tolist") else wanted
        return list(map(self.find, wanted if isinstance(wanted, list | tuple | range) else [wanted]))

    def find(self, wanted: str | int) -> int:
        """The output that a user named, by its text or its number."""
        if not isinstance(wanted, str):
            check_integer("a token to follow", wanted, 0, self.count - 1)
            return int(wanted)
        if labels := self.checkpoint.labels:
            if wanted not in labels:
                raise ArgumentError(
                    f"{wanted!r} is not a label: follow one of {', '.join(map(escape, labels))}"
                )
            return labels.index(wanted)
        tokens = self.checkpoint.tokenizer.encode(wanted, continues=True)
        if len(tokens) != 1:
            spelled = " ".join(map(self.token_label, tokens))
            raise ArgumentError(
                f"{wanted!r} is {len(tokens)} tokens ({spelled}): follow one. Most words start with a space"
            )
        return self.find(tokens[0])
