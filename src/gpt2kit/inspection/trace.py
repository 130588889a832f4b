"""What one pass through the model leaves behind."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2kit.errors import require_extra

if TYPE_CHECKING:
    from types import ModuleType

    from matplotlib.figure import Figure


class Candidate(NamedTuple):
    token: int  # for a classifier, the label's index
    label: str
    probability: float


class Lens(NamedTuple):
    """What the model would predict after each token if it stopped early. All are [layer + 1, token]."""

    tokens: NDArray[np.int64]
    labels: list[list[str]]
    probabilities: NDArray[np.float32]


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """A picture of a long text shows its end, or the tokens from `start`."""

    tokens: list[int]
    labels: list[str]  # the tokens, readable
    attention: NDArray[np.float32]  # [layer, head, to, from]; each row sums to 1
    hidden_states: NDArray[np.float32]  # [layer + 1, token, width]: the embeddings, then each block's output
    next_tokens: list[Candidate]  # likeliest first
    lens: Lens
    predicts: str = "next token"  # or "label"

    def plot_head(self, layer: int = 0, head: int = 0, start: int | None = None) -> "Figure":
        """Where each token looks, in one head."""
        return _figures().one_head(self.attention, self.labels, layer, head, start)

    def plot_heads(self, layer: int | None = None, start: int | None = None) -> "Figure":
        """Every head of the model at a glance, or those of one layer with their tokens."""
        if layer is None:
            return _figures().all_heads(self.attention, self.labels, start)
        return _figures().layer_heads(self.attention, self.labels, layer, start)

    def plot_lens(self, start: int | None = None) -> "Figure":
        """The prediction forming, layer by layer."""
        return _figures().lens(self.lens.labels, self.lens.probabilities, self.predicts, self.labels, start)

    def plot_next(self) -> "Figure":
        """The likeliest next tokens, as bars."""
        _, predicted, probabilities = zip(*self.next_tokens, strict=True)
        return _figures().next_tokens(predicted, probabilities, self.predicts, self.labels)

    def __repr__(self) -> str:
        layers, heads, tokens, _ = self.attention.shape
        best = self.next_tokens[0]
        return (
            f"<Trace of {tokens} tokens, {layers} layers, {heads} heads; "
            f"{self.predicts} {best.label} ({best.probability:.1%})>"
        )


def _figures() -> "ModuleType":
    require_extra("matplotlib", "Drawing a trace")
    from gpt2kit.inspection import figures

    return figures
