"""How likely a model finds a text: by token, by word and as a whole."""

from gpt2kit.scoring.result import Score
from gpt2kit.scoring.texts import ScoreOptions, score, score_each
from gpt2kit.scoring.windows import Progress
from gpt2kit.scoring.words import Word

__all__ = ["Progress", "Score", "ScoreOptions", "Word", "score", "score_each"]
