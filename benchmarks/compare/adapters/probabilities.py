"""From logits to log-probabilities and quality figures."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

_ROWS = 4  # of 50,257 floats: a block that stays in a core's second-level cache


def token_logprobs(logits: np.ndarray, tokens: list[int], threads: int) -> np.ndarray:
    """Of each token after the first, for runtimes that stop at logits. Overwrites `logits`."""
    logits = logits[: len(tokens) - 1]
    logprobs = logits[np.arange(len(logits)), tokens[1:]]

    def normalise(thread: int) -> None:
        for start in range(thread * _ROWS, len(logits), threads * _ROWS):
            block = logits[start : start + _ROWS]
            highest = block.max(axis=1)
            block -= highest[:, None]
            logprobs[start : start + _ROWS] -= highest + np.log(np.exp(block, out=block).sum(axis=1))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(normalise, range(threads)))
    return logprobs


def option_inputs(context: list[int], options: list[list[int]]) -> list[list[int]]:
    """What predicts each option's tokens, once all of the context but its last token is in the KV cache."""
    return [[context[-1], *option[:-1]] for option in options]


def option_logprobs(logits: np.ndarray, options: list[list[int]], threads: int) -> np.ndarray:
    """Of all the options' tokens, from the logits of their `option_inputs`."""
    targets = [token for option in options for token in option]
    return token_logprobs(logits.reshape(len(targets), -1), [0, *targets], threads)


def _log_softmax(row: np.ndarray) -> np.ndarray:
    shifted = row.astype(np.float64) - row.max()
    return shifted - np.log(np.exp(shifted).sum())


def compare_logits(logits: np.ndarray, reference: np.ndarray, tokens: list[int]) -> dict[str, float]:
    """Means over a window: KL from the reference, the same top token, and the ratio of perplexities."""
    figures = []
    for position, target in enumerate(tokens[1:]):
        own, true = _log_softmax(logits[position]), _log_softmax(reference[position])
        kl = (np.exp(true) * (true - own)).sum()
        figures.append((kl, own.argmax() == true.argmax(), own[target], true[target]))
    kl, same_top, logprob, true_logprob = np.mean(figures, axis=0)
    return {
        "kl": float(kl),
        "same_top": float(same_top),
        "perplexity": float(np.exp(-logprob)),
        "perplexity_ratio": float(np.exp(true_logprob - logprob)),
    }
