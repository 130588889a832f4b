"""lm-evaluation-harness on transformers, with its HellaSwag task pointed at a local file."""

from collections.abc import Callable
from pathlib import Path

import lm_eval
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM

from benchmarks.compare.adapters import huggingface

_BATCH_SIZE = 16
_METRICS = ("acc", "acc_norm")


class Runtime(huggingface.Runtime):
    def describe(self) -> str:
        return f"lm-evaluation-harness {lm_eval.__version__}"

    def multiple_choice(self, path: str) -> Callable[[], tuple[int, int]]:
        model = HFLM(self.model, tokenizer=self.tokenizer, batch_size=_BATCH_SIZE)
        config = {
            "task": "hellaswag",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"validation": path}, "cache_dir": str(Path(path).parent)},
            "validation_split": "validation",
            "num_fewshot": 0,
            "output_type": "multiple_choice",
            "doc_to_text": "ctx",
            "doc_to_choice": "endings",
            "doc_to_target": "label",
            "metric_list": [
                {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in _METRICS
            ],
        }
        task = ConfigurableTask(config=config)

        def evaluate() -> tuple[int, int]:
            done = lm_eval.evaluate(model, {"hellaswag": task}, bootstrap_iters=0, log_samples=False)
            plain, normalised = (done["results"]["hellaswag"][f"{name},none"] for name in _METRICS)
            return round(plain * len(task.eval_docs)), round(normalised * len(task.eval_docs))

        return evaluate
