"""OpenAI's completions and chat APIs, and a playground, for one model. `docs/serving.md` is the reference."""

from gpt2kit.server.access import Access
from gpt2kit.server.app import create_app
from gpt2kit.server.http_server import HttpServer
from gpt2kit.server.limits import Limits

__all__ = ["Access", "HttpServer", "Limits", "create_app"]
