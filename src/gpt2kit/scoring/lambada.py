"""LAMBADA: predict each passage's last word, as lm-evaluation-harness's `lambada_openai` asks it."""

from dataclasses import dataclass

from gpt2kit.data.tables import read_table
from gpt2kit.data.text import Source
from gpt2kit.engines.protocol import Engine
from gpt2kit.errors import check_integer
from gpt2kit.scoring.result import perplexity
from gpt2kit.scoring.windows import Passage, Progress, predict
from gpt2kit.tokenizer import Tokenizer


@dataclass(frozen=True)
class Lambada:
    passages: int
    correct: int  # passages in which every token of the last word is the greedy choice
    accuracy: float
    perplexity: float  # per last word
    last_token_accuracy: float  # an easier task, which comes close to the GPT-2 paper's figures


def read_passages(source: Source, limit: int | None = None) -> list[tuple[str, str]]:
    """Each passage's context, and its last word with the space before it."""
    if limit is not None:
        check_integer("limit", limit, 1)
    table = read_table(source, ["text"])
    column = table.text_column()
    pairs = []
    for row in table.rows[:limit]:
        text = table.text(row, column, required=True).rstrip()
        context = text.rpartition(" ")[0].rstrip()
        if not context:
            raise table.error(row, "a passage needs a context and a last word, with a space between them")
        pairs.append((context, text[len(context) :]))
    return pairs


def evaluate(
    engine: Engine, tokenizer: Tokenizer, pairs: list[tuple[str, str]], progress: Progress | None = None
) -> Lambada:
    """`progress` counts passages."""
    contexts, last_words = (tokenizer.encode_batch(side) for side in zip(*pairs, strict=True))
    passages = list(map(Passage, contexts, last_words))
    correct, last_correct, logprob = 0, 0, 0.0
    if progress:
        progress(0, len(pairs))
    for done, (word, scores) in enumerate(zip(last_words, predict(engine, passages, top=1), strict=True), 1):
        greedy = scores.top_ids[:, 0].tolist()
        correct += greedy == word
        last_correct += greedy[-1] == word[-1]
        logprob += float(scores.logprobs.sum())
        if progress:
            progress(done, len(pairs))
    count = len(pairs)
    return Lambada(count, correct, correct / count, perplexity(logprob, count), last_correct / count)
