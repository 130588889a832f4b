"""Multi-step decoding: a GPU samples several tokens of each sequence before the host looks at any.

Its step can be shorter than the host's own work on a batch. Tokens past a text's end are thrown away.
"""

from gpt2kit.engines.protocol import Engine, MultiStepEngine
from gpt2kit.generation.sequence import SequenceState


class MultiStepDecoder:
    """Advances sequences on an engine that samples by itself."""

    def __init__(self, engine: Engine) -> None:
        is_able = isinstance(engine, MultiStepEngine) and engine.max_steps > 1
        self._engine: MultiStepEngine | None = engine if is_able else None  # type: ignore[assignment]

    def advance(self, sequences: list[SequenceState]) -> bool:
        """Adds tokens to every sequence, or to none if one needs the host. Says which it did.

        All or none, since one that took single steps beside the others would wait for all of theirs.
        """
        engine = self._engine
        if engine is None or any(sequence.needs_host for sequence in sequences):
            return False
        runs = [sequence.multi_step_run(engine.max_steps) for sequence in sequences]
        sampled = engine.decode(runs, sequences[0].request.vocabulary)
        for sequence, tokens in zip(sequences, sampled, strict=True):
            sequence.tokens.extend(tokens)
        return True
