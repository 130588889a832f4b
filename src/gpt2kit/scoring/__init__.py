"""How likely a model finds a text: by token, by word and as a whole."""

from gpt2kit.scoring.result import Score
from gpt2kit.scoring.scorer import ScoreOptions, Scorer
from gpt2kit.scoring.words import Word

__all__ = ["Score", "ScoreOptions", "Scorer", "Word"]
