"""Does what OpenVINO's exporter does for fp16 or int8 weights, without tracing the model again."""

import shutil
import sys
from pathlib import Path

import openvino

MODEL = "openvino_model"


def compress(source: Path, destination: Path, weights: str) -> None:
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns(f"{MODEL}.*"))
    model = openvino.Core().read_model(source / f"{MODEL}.xml")
    if weights == "int8":
        import nncf

        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
        options = model.get_rt_info("runtime_options").value
        del options["KV_CACHE_PRECISION"]  # leaves the cache to OpenVINO's default, as the exporter does
        model.set_rt_info(options, "runtime_options")
    openvino.save_model(model, destination / f"{MODEL}.xml", compress_to_fp16=weights == "fp16")


if __name__ == "__main__":
    compress(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
