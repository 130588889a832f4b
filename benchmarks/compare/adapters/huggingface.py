"""transformers, with its key-value cache and fused attention."""

from time import perf_counter

import numpy as np
import torch
import transformers

from benchmarks.compare.adapters import TEMPERATURE, TOP_K, Adapter, Generated


class _Clock(transformers.generation.BaseStreamer):
    """Is handed the prompt, then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(perf_counter())

    def end(self) -> None:
        pass


class Runtime(Adapter):
    def __init__(self, source: str, threads: int, dtype: str) -> None:
        torch.set_num_threads(threads)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=getattr(torch, dtype), attn_implementation="sdpa"
        )

    def describe(self) -> str:
        capability = torch.backends.cpu.get_cpu_capability()
        return f"transformers {transformers.__version__}, torch {torch.__version__}, {capability}"

    @torch.inference_mode()
    def generate(self, prompts: list[str], new_tokens: int, seed: int) -> Generated:
        torch.manual_seed(seed)
        inputs, clock = self.tokenizer(prompts, return_tensors="pt"), _Clock()
        tokens = self.model.generate(
            **inputs,
            max_new_tokens=new_tokens,
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=TOP_K,
            eos_token_id=None,
            streamer=clock,
        )[:, inputs.input_ids.shape[1] :]
        return Generated(self.tokenizer.batch_decode(tokens), tokens.numel(), clock.times[1])

    @torch.inference_mode()
    def score(self, text: str) -> np.ndarray:
        tokens = self.tokenizer(text, return_tensors="pt").input_ids
        logits = self.model(tokens, use_cache=False).logits[0, :-1]
        return logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].float().numpy()

    @torch.inference_mode()
    def logits(self, tokens: list[int]) -> np.ndarray:
        return self.model(torch.tensor([tokens]), use_cache=False).logits[0].float().numpy()
