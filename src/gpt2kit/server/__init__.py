"""OpenAI's completions API and a playground, for one model. `docs/serving.md` is the reference."""

from gpt2kit.server.access import Access
from gpt2kit.server.app import create_app
from gpt2kit.server.limits import Limits

__all__ = ["Access", "Limits", "create_app"]
