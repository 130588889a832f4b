"""OpenAI's original TensorFlow checkpoints, and the runs that gpt-2-simple saves."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.files import damaged, first_bytes, read_json, read_side_file
from gpt2kit.checkpoints.formats import tensor_bundle
from gpt2kit.checkpoints.head_count import check_head_count
from gpt2kit.checkpoints.protobuf import FormatError
from gpt2kit.checkpoints.sources import LocalFolder
from gpt2kit.checkpoints.tensors import FLOAT_TYPES, Floats, InFile, StoredTensor, WeightsFile, not_floats
from gpt2kit.checkpoints.tokenizer_files import tokenizer_loader
from gpt2kit.checkpoints.weights import Weights
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError

# hparams.json's names for GPTConfig's fields
HPARAMS = {
    "n_vocab": "vocab_size",
    "n_ctx": "context_length",
    "n_embd": "emb_dim",
    "n_head": "n_heads",
    "n_layer": "n_layers",
}
_DTYPES = {1: "F32", 2: "F64", 14: "BF16", 19: "F16"}  # from types.proto
_TRAINING_STATE = re.compile(r"adam|adafactor|momentum|_power(_\d+)?$|global_step", re.IGNORECASE)
_MOST_AXES = 8


def latest_prefix(folder: Path) -> Path | None:
    """The checkpoint that the folder's `checkpoint` file names, or else the one with the highest step."""
    prefixes = {index.stem: index.with_suffix("") for index in folder.glob("[!.]*.index")}
    if (state := folder / "checkpoint").is_file():
        with state.open("rb") as file:
            text = file.read(8192).decode("utf-8-sig", errors="replace")
        # The path may be another computer's, so only its last part counts.
        named = re.search(r'^model_checkpoint_path:\s*"(?:.*[/\\])?(.*)"', text, re.MULTILINE)
        if named and named[1] in prefixes:
            return prefixes[named[1]]
    steps = {name: [int(number) for number in re.findall(r"\d+", name)] for name in sorted(prefixes)}
    return prefixes[max(steps, key=steps.__getitem__)] if prefixes else None


def openai_name(variable: str) -> str:
    """`model/h0/ln_1/g` becomes `h.0.ln_1.weight`."""
    parts = re.sub(r"^h(\d+)/", r"h/\1/", variable.removeprefix("model/")).split("/")
    leaf = parts.pop() if len(parts) > 1 else "w"
    return ".".join([*parts, {"w": "weight", "g": "weight", "b": "bias"}.get(leaf, leaf)])


def read(name: str, path: Path, n_heads: int | None, need_weights: bool = True) -> Checkpoint:
    """`path` is a folder, a prefix or one of a prefix's files. Each tensor's sum is checked as it is read."""
    return _open(name, path, n_heads, need_weights)[0]


def map_variables(path: Path, n_heads: int | None) -> tuple[GPTConfig, dict[str, Floats]]:
    """Every tensor at once, verified, under `openai_name`s: writable views of the mapped data file."""
    checkpoint, weights, files = _open(str(path), path, n_heads, need_weights=True)
    for file in files:
        file.map()
    return checkpoint.config, {name: tensor.read() for name, tensor in weights.stored.items()}


def _open(
    name: str, path: Path, n_heads: int | None, need_weights: bool
) -> tuple[Checkpoint, Weights, list[WeightsFile]]:
    prefix = (
        latest_prefix(path) if path.is_dir() else re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    )
    index_file = Path(f"{prefix}.index")
    try:
        index = tensor_bundle.read_index(read_side_file(index_file, tensor_bundle.LARGEST_INDEX))
    except FormatError as error:
        raise damaged(index_file, error) from None
    entries = {key: entry for key, entry in index.entries.items() if not _TRAINING_STATE.search(key)}

    ends: dict[int, int] = {}
    for entry in entries.values():
        ends[entry.shard] = max(ends.get(entry.shard, 0), entry.offset + entry.size)
    files = {shard: WeightsFile(Path(f"{prefix}.data-{shard:05}-of-{index.n_shards:05}")) for shard in ends}
    has_weights = need_weights or any(file.path.exists() for file in files.values())
    for shard, file in files.items() if has_weights else ():
        first_bytes(file.path)
        if (size := file.path.stat().st_size) < ends[shard]:
            raise damaged(file.path, f"it has {size:,} bytes of {ends[shard]:,}")

    stored = {
        openai_name(key): _stored(key, entry, files[entry.shard], index_file)
        for key, entry in entries.items()
    }
    weights = Weights(stored, index_file)
    folder = LocalFolder(index_file.parent)
    hparams = read_json(folder.find("hparams.json"))
    config = weights.infer_config(1 if "n_head" in hparams else n_heads)
    try:
        config = replace(config, **{ours: hparams[key] for key, ours in HPARAMS.items() if key in hparams})
    except ArgumentError as error:
        raise CheckpointError(f"{folder.find('hparams.json')} does not describe a model: {error}") from None
    config, tensors = weights.assemble(config)
    tensors.depend_on([WeightsFile(index_file), *files.values()], [config])
    if has_weights and n_heads is None and "n_head" not in hparams:
        check_head_count(config, tensors, index_file)
    loader = tokenizer_loader(name, config.vocab_size, [folder])
    checkpoint = Checkpoint(name, "TensorFlow", config, tensors if has_weights else {}, loader)
    return checkpoint, weights, list(files.values())


def _stored(variable: str, entry: tensor_bundle.Entry, file: WeightsFile, index_file: Path) -> StoredTensor:
    if entry.is_partitioned:
        raise CheckpointError(f"{index_file} splits {variable!r} across devices: save it from one device")
    if entry.dtype not in _DTYPES:
        raise not_floats(index_file, f"{entry.dtype} ({variable!r})")
    dtype = _DTYPES[entry.dtype]
    item_size = np.dtype(FLOAT_TYPES[dtype]).itemsize
    if len(entry.shape) > _MOST_AXES or math.prod(entry.shape) * item_size != entry.size:
        raise damaged(index_file, f"the shape and size of {variable!r} disagree")

    def verify(raw: np.ndarray) -> None:
        if tensor_bundle.checksum(raw) != entry.checksum:
            raise damaged(file.path, f"{variable} fails its checksum")

    # OpenAI's matrices are convolutions of width one: [1, in, out].
    shape = entry.shape[1:] if len(entry.shape) == 3 and entry.shape[0] == 1 else entry.shape
    return InFile(file, entry.offset, dtype, shape, verify)
