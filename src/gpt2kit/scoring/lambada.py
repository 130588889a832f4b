"""LAMBADA: predict each passage's last word, as lm-evaluation-harness's `lambada_openai` asks it."""

from dataclasses import dataclass

from gpt2kit.data.tables import Table
from gpt2kit.scoring.result import perplexity
from gpt2kit.scoring.scorer import Scorer
from gpt2kit.scoring.windows import Progress, predict


@dataclass(frozen=True)
class Lambada:
    passages: int
    correct: int  # passages in which every token of the last word is the greedy choice
    accuracy: float
    perplexity: float  # per last word
    last_token_accuracy: float  # an easier task, which comes close to the GPT-2 paper's figures


def read_passages(table: Table, text_column: str | None = None) -> list[tuple[str, str]]:
    """Each passage's context, and its last word with the space before it."""
    column = table.text_column(text_column)
    pairs = []
    for row in table.complete_rows(column):
        text = table.text(row, column).strip()
        context = text.rpartition(" ")[0].rstrip()
        if not context:
            raise table.error(row, "a passage needs a context and a last word, with a space between them")
        pairs.append((context, text[len(context) :]))
    return pairs


def evaluate(scorer: Scorer, pairs: list[tuple[str, str]], progress: Progress | None = None) -> Lambada:
    """Score what `read_passages` gave. `progress` counts the last words' tokens."""
    contexts, last_words = zip(*pairs, strict=True)
    passages = scorer.passages(last_words, contexts)
    results = predict(scorer.prefix_cache, passages, top=1, progress=progress)
    correct = 0
    last_correct = 0
    logprob = 0.0
    for passage, scores in zip(passages, results, strict=True):
        is_greedy = scores.top_ids[:, 0] == passage.tokens
        if is_greedy.all():
            correct += 1
        if is_greedy[-1]:
            last_correct += 1
        logprob += float(scores.logprobs.sum())
    count = len(pairs)
    return Lambada(count, correct, correct / count, perplexity(logprob, count), last_correct / count)
