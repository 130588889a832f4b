"""OpenVINO GenAI for generation, and OpenVINO itself for logits, which GenAI does not give."""

import os
from functools import cached_property
from pathlib import Path
from time import perf_counter

import numpy as np
import openvino
import openvino_genai
from openvino import opset13

from benchmarks.compare.adapters import TEMPERATURE, TOP_K, Adapter, Generated
from benchmarks.compare.adapters.probabilities import token_logprobs

_QUALITY_CHUNK = 128  # a window fed whole would never read the cache, which OpenVINO may quantise


def _start_without_avx512() -> None:
    """Most float32 products go through MLAS, which picks its kernels once, at the first of them."""
    from benchmarks.compare.adapters.without_avx512 import hidden_avx512

    core, ones = openvino.Core(), np.ones((64, 64), np.float32)
    core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")  # loads the plugin, which holds the GIL
    x = opset13.parameter(ones.shape, np.float32)
    product = openvino.Model([opset13.matmul(x, opset13.constant(ones.cumsum(0)), False, False)], [x])
    with hidden_avx512():
        core.compile_model(product, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(ones)


class Runtime(Adapter):
    def __init__(self, source: str, threads: int, **properties: str) -> None:
        if os.environ.get("HIDE_AVX512"):
            _start_without_avx512()
        self.source, self.threads = Path(source), threads
        self.properties = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", **properties}
        self.tokenizer = openvino_genai.Tokenizer(self.source)

    @cached_property
    def pipeline(self) -> openvino_genai.LLMPipeline:
        scheduler = openvino_genai.SchedulerConfig()  # paged attention, the faster of its two
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = 1024
        return openvino_genai.LLMPipeline(
            self.source, self.tokenizer, "CPU", scheduler_config=scheduler, **self.properties
        )

    @cached_property
    def request(self) -> openvino.InferRequest:
        model = openvino.compile_model(self.source / "openvino_model.xml", "CPU", self.properties)
        return model.create_infer_request()

    def describe(self) -> str:
        abilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        kinds = [kind for kind in abilities if kind in ("FP32", "BF16")]
        return f"OpenVINO GenAI {openvino_genai.__version__.split('-')[0]}, {' '.join(kinds)}"

    def generate(self, prompts: list[str], new_tokens: int, seed: int) -> Generated:
        config = openvino_genai.GenerationConfig(
            max_new_tokens=new_tokens,
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=TOP_K,
            ignore_eos=True,
            rng_seed=seed,
            apply_chat_template=False,
        )
        start = perf_counter()
        done = self.pipeline.generate(prompts, config)
        metrics = done.perf_metrics
        first_token_at = start + metrics.get_ttft().mean / 1000
        return Generated(done.texts, metrics.get_num_generated_tokens(), first_token_at)

    def _forward(self, tokens: list[int], start: int = 0) -> np.ndarray:
        if not start:
            self.request.reset_state()
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, start + len(tokens)), np.int64),
            "position_ids": start + np.arange(len(tokens))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return self.request.infer(inputs, share_outputs=True)["logits"][0]

    def score(self, text: str) -> np.ndarray:
        tokens = self.tokenizer.encode(text).input_ids.data[0].tolist()
        return token_logprobs(self._forward(tokens), tokens, self.threads)

    def logits(self, tokens: list[int]) -> np.ndarray:
        starts = range(0, len(tokens), _QUALITY_CHUNK)
        return np.concatenate([self._forward(tokens[at : at + _QUALITY_CHUNK], at).copy() for at in starts])
