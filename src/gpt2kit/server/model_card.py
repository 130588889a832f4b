"""What the one served model is called, and what `/v1/models` says of it."""

import os
import time
from pathlib import Path

from gpt2kit.checkpoints.sources import REPOSITORIES
from gpt2kit.classifier import Classifier
from gpt2kit.language_model import LanguageModel
from gpt2kit.server.errors import ApiError, quoted
from gpt2kit.server.limits import Limits


class ModelCard:
    """Has the model's `name` in the API, and as `body` its entry in `/v1/models`."""

    def __init__(self, model: LanguageModel | Classifier, name: str | None, limits: Limits) -> None:
        checkpoint = model.checkpoint
        source = checkpoint.name
        path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111 (links keep their names)
        is_path = os.path.exists(path) or os.path.exists(f"{path}.index")  # noqa: PTH110 (never raises)
        self.name = name or (path.name if is_path else source)  # clients need not learn where files are kept
        self._names = {self.name.lower(), source.lower()}
        if not is_path:
            repository = REPOSITORIES.get(source.lower(), source.lower())
            self._names.add(repository)
            self._names |= {size for size, known in REPOSITORIES.items() if known == repository}

        task = "instruct" if checkpoint.template else "text"
        self.body = {
            "id": self.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "gpt2kit",
            "task": "classify" if isinstance(model, Classifier) else task,
            "context_length": checkpoint.config.context_length,
            "max_tokens": limits.max_tokens,
            "fingerprint": checkpoint.fingerprint,
            "eos_token_ids": checkpoint.eos_ids,
            "has_chat_template": isinstance(model, LanguageModel)
            and bool(checkpoint.chat_template or checkpoint.template),
            "labels": checkpoint.labels,
            "problem_type": model.problem_type if isinstance(model, Classifier) else None,
        }

    def check(self, name: str) -> None:
        """A request's model is only ever compared, never opened."""
        if name and name.lower() not in self._names:
            message = f"this server runs {self.name!r}, not {quoted(name)}: ask for that, or leave model out"
            raise ApiError(404, message, "model", "model_not_found")
