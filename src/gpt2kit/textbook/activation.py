"""The book's name for GPT-2's activation."""

from torch import nn


class GELU(nn.GELU):
    """GELU's tanh approximation, which GPT-2 was trained with. torch's own default is the exact form."""

    def __init__(self) -> None:
        super().__init__(approximate="tanh")
