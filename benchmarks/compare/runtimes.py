"""The runtimes that are compared, and their settings."""

from dataclasses import dataclass, field
from typing import Any

from llvmlite.binding import get_host_cpu_features


@dataclass(frozen=True)
class Runtime:
    name: str
    environment: str
    adapter: str
    form: str  # of the model's files
    settings: dict[str, Any]
    variables: dict[str, str] = field(default_factory=dict)


OUR_FLOAT32, OUR_INT16, OUR_INT8 = OURS = ("gpt2kit-float32", "gpt2kit-int16", "gpt2kit-int8")
REFERENCE = "transformers-float32"
_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}


def library_of(name: str) -> str:
    """The library that a runtime's name starts with."""
    return name.partition("-")[0]


def all_runtimes(isa: str) -> dict[str, Runtime]:
    features = get_host_cpu_features()
    # Without the instructions, torch emulates bfloat16 on x86, some 40 times slower.
    has_bfloat16 = isa == "native" and features.get("avx512bf16", True)
    runtimes = [Runtime(name, "gpt2kit", "ours", "name", {"precision": name.split("-")[1]}) for name in OURS]
    runtimes += [
        Runtime(f"transformers-{dtype}", "transformers", "huggingface", "original", {"dtype": dtype})
        for dtype in ("float32", "bfloat16")
        if dtype == "float32" or has_bfloat16
    ]
    runtimes += [
        Runtime(f"llama-{kind}{suffix}", f"llama-{isa}", "llama", f"{kind}.gguf", {"flash_attention": flash})
        for kind in ("F32", "F16", "Q8_0")
        for suffix, flash in (("", False), ("-flash", True))
    ]
    # Left to itself, CTranslate2 stops at AVX2 outside its matrix products.
    widest = {"CT2_FORCE_CPU_ISA": "AVX512"} if features.get("avx512bw") else {}
    runtimes += [
        Runtime(f"ctranslate2-{kind}", "ctranslate2", "ct2", "ctranslate2", {"compute_type": kind}, widest)
        for kind in ("float32", "int8")
    ]
    runtimes += [
        Runtime(f"openvino-{name}", "openvino", "genai", f"openvino-{weights}", properties)
        for name, weights, properties in (
            ("float32", "fp32", _FLOAT32),
            ("float16", "fp16", _FLOAT32 | {"KV_CACHE_PRECISION": "f16"}),
            ("default", "fp32", {}),
            ("int8", "int8", {}),
        )
    ]
    runtimes += [
        Runtime(f"onnxruntime-{name}", "onnxruntime", "ort", f"onnx-{weights}", {})
        for name, weights in (("float32", "fp32"), ("int8", "int8"))
    ]
    runtimes.append(Runtime("lm_eval-float32", "lm-eval", "harness", "original", {"dtype": "float32"}))
    return {runtime.name: runtime for runtime in runtimes}
