"""`POST /v1/inspect`: the attention and the logit lens at a prompt's last token, for the playground."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from gpt2kit.engines.protocol import check_tokens
from gpt2kit.errors import require_extra
from gpt2kit.generation.options import Options
from gpt2kit.language_model import LanguageModel
from gpt2kit.server.choices import TokenNames
from gpt2kit.server.limits import AdmissionControl
from gpt2kit.server.responder import Responder
from gpt2kit.server.schema import InspectBody
from gpt2kit.system.locks import fork_safe_cached_property

if TYPE_CHECKING:
    from gpt2kit.model import GPTModel

_LENS_POSITIONS = 2  # what was predicted in the last token's place, and what is predicted after it
_DECIMALS = 4


class InspectionEndpoint:
    """Runs `GPTModel` on the served weights, in a thread of its own."""

    def __init__(self, lm: LanguageModel, name: str, admission: AdmissionControl) -> None:
        self._lm = lm
        self._name = name
        self._admission = admission
        self._names = TokenNames(lm.tokenizer)
        # One at a time, beside the batch. A request that is dropped while it waits is never run.
        self._worker = ThreadPoolExecutor(1, "gpt2kit-inspection")

    async def answer(self, body: InspectBody, responder: Responder) -> None:
        require_extra("torch", "Looking inside the model")
        with self._admission.admit(1, "the number of prompts", "prompt"):
            result = await asyncio.wrap_future(self._worker.submit(self._inspect, body.prompt))
        await responder.send_json(lambda: result, is_large=True)

    @fork_safe_cached_property
    def _model(self) -> "GPTModel":
        """Built at the first request, so that no other server pays for importing torch."""
        from gpt2kit.modules import build_model

        return build_model(self._lm.checkpoint, copy=False)

    def _inspect(self, prompt: str | list[int]) -> dict[str, Any]:
        from gpt2kit.inspection import inspect_last

        (tokens,) = self._lm.request([prompt], Options(0, raw=True)).prompts
        check_tokens(tokens, self._lm.vocabulary)
        found = inspect_last(self._model, tokens, _LENS_POSITIONS, self._lm.vocabulary)
        layers = zip(found.lens_tokens.tolist(), found.lens_probabilities.tolist(), strict=True)
        return {
            "object": "inspection",
            "model": self._name,
            "token_ids": tokens,
            "attention": found.attention[:, :, -1].astype(float).round(_DECIMALS).tolist(),
            "lens": [list(map(self._prediction, ids, probabilities)) for ids, probabilities in layers],
        }

    def _prediction(self, token: int, probability: float) -> dict[str, Any]:
        return {"id": token, "token": self._names[token], "probability": probability}
