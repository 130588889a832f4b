"""What a generation gives."""

from dataclasses import dataclass, field

from gpt2kit.generation.logprobs import Logprob


@dataclass(frozen=True)
class Completion:
    """One generated text.

    Attributes:
        text: The continuation, without the prompt, a stop string or an end token that ended it.
        tokens: Its ids, with those that spelled a stop string.
        finish_reason: "length" or "stop".
        logprobs: If asked for, one for each token, and for an end token that ended the text.
        truncated: The window was too short, so some tokens were generated without the start of the text.
        dropped_turns: How many of a conversation's oldest turns were left out to fit the window.
    """

    text: str
    tokens: list[int]
    finish_reason: str
    logprobs: list[Logprob] | None = None
    truncated: bool = field(default=False, compare=False)
    dropped_turns: int = field(default=0, compare=False)

    def _repr_html_(self) -> str:
        """For a notebook."""
        from html import escape

        from gpt2kit.system.notebook import html_paragraph

        facts = [f"tokens: {len(self.tokens):,}", f"finish reason: {self.finish_reason}"]
        if self.truncated:
            facts.append("the window dropped the start of the text")
        if self.dropped_turns:
            facts.append(f"oldest turns dropped: {self.dropped_turns:,}")
        # A browser drops a newline that opens a <pre>, so the text's own must not be the first.
        text = f'<pre style="white-space: pre-wrap">\n{escape(self.text)}</pre>'
        return f'{text}<div style="font-size: smaller">{html_paragraph(" · ".join(facts))}</div>'
