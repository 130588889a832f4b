"""`POST /v1/classify`."""

import asyncio
from dataclasses import asdict

from gpt2kit.classifier import Classifier, Prediction
from gpt2kit.engines.protocol import Run
from gpt2kit.server.errors import ApiError
from gpt2kit.server.limits import AdmissionControl
from gpt2kit.server.responder import Responder
from gpt2kit.server.schema import ClassifyBody

_TEXTS_AT_ONCE = 16  # between which other requests get a turn, and a dropped one ends


class ClassificationEndpoint:
    """Labels texts a few at a time, with requests taking turns."""

    def __init__(self, classifier: Classifier, name: str, admission: AdmissionControl) -> None:
        self._classifier = classifier
        self._name = name
        self._admission = admission
        self._lock = asyncio.Lock()
        classifier.engine.logits([Run(None, [0])])  # warm-up

    async def answer(self, body: ClassifyBody, responder: Responder) -> None:
        texts = [body.input] if isinstance(body.input, str) else body.input
        predictions: list[Prediction] = []
        with self._admission.admit(len(texts), "the number of texts", "input"):
            if empty := [number for number, text in enumerate(texts, 1) if not text.strip()]:
                raise ApiError(400, f"text {empty[0]} is empty: leave it out", "input")
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                async with self._lock:
                    part = self._classifier.predict_each(texts[start : start + _TEXTS_AT_ONCE])
                    await asyncio.to_thread(predictions.extend, part)
        data = [
            {"index": index, **asdict(prediction), "labels": prediction.labels}
            for index, prediction in enumerate(predictions)
        ]
        await responder.send_json(lambda: {"object": "list", "model": self._name, "data": data})
