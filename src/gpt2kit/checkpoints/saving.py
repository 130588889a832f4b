"""Writing a model for transformers, the book or llama.cpp, without losing what is at the destination."""

import json
import os
from collections import OrderedDict
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from gpt2kit.checkpoints import tokenizer_files
from gpt2kit.checkpoints.checkpoint import Checkpoint
from gpt2kit.checkpoints.files import read_json, write_json
from gpt2kit.checkpoints.formats.huggingface import ADAPTER_CONFIG, GENERATION_CONFIG, WEIGHTS, shard_names
from gpt2kit.checkpoints.formats.tensor_files import write_safetensors
from gpt2kit.checkpoints.settings import describes_gpt2, to_settings
from gpt2kit.checkpoints.sources import LocalFolder
from gpt2kit.checkpoints.weights import GGUF, OPENAI, export
from gpt2kit.config import GPTConfig
from gpt2kit.errors import ArgumentError, CheckpointError, require_extra
from gpt2kit.system.atomic import (
    atomic_path,
    check_destination,
    flush_to_disk,
    rename,
    rename_all,
    staging_folder,
)
from gpt2kit.system.resources import require_memory
from gpt2kit.tokenizer import NO_TOKEN, stated_ids

_BY_SUFFIX = {".gguf": "gguf", ".pth": "textbook", ".pt": "textbook"}
# These would be overwritten, or else read as part of the new model.
_SIDE_FILES = (
    *("tokenizer.json", "spiece.model", "tokenizer.model", *tokenizer_files.SETTINGS_FILES),
    *("generation_config.json", "config.json"),
)


def choose_format(destination: str | os.PathLike[str], to: str | None, overwrite: bool) -> str:
    """The format to write. Whatever can be refused before a model is fetched is refused here."""
    to = _BY_SUFFIX.get(Path(destination).suffix.lower(), "hf") if to is None else to.lower()
    if to not in _WRITERS:
        raise ArgumentError(f"cannot convert to {to!r}: the formats are {', '.join(_WRITERS)}")
    path = check_destination(destination, overwrite)
    if to == "hf" and path.is_file():
        raise ArgumentError(f"{destination} is a file: name a folder to write")
    if _is_in_use(path):
        if to != "hf":
            raise ArgumentError(f"{destination} is a folder: name a file to write")
        check_replaceable(path)
    return to


def save_checkpoint(
    checkpoint: Checkpoint,
    destination: str | os.PathLike[str],
    to: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write a model for another program. A failure leaves the destination as it was.

    Args:
        checkpoint: The model.
        destination: The folder or file to write.
        to: "hf", "textbook" or "gguf". By default the destination's suffix decides.
        overwrite: Whether to replace the file, or the model in the folder. Its other files are kept.
    """
    writer = _WRITERS[choose_format(destination, to, overwrite)]
    path = check_destination(destination, overwrite)
    try:
        if _is_in_use(path):
            save_model(checkpoint, path)
        else:
            with atomic_path(destination, overwrite) as staged:
                writer(checkpoint, staged)
    except OSError as error:
        raise CheckpointError(
            f"cannot write {destination} ({error.strerror or error}): check the folder and its free space"
        ) from None


def _is_in_use(path: Path) -> bool:
    return path.is_dir() and any(path.iterdir())


def check_replaceable(folder: Path) -> None:
    """Raise ArgumentError if `save_model` would replace or remove what is not part of a GPT-2 in `folder`."""
    if (folder / ADAPTER_CONFIG).exists():
        raise ArgumentError(
            f"{folder} holds an adapter, which would change the new model: name another folder"
        )
    files = _model_files(folder)
    try:
        settings = read_json(LocalFolder(folder).find("config.json"))
    except CheckpointError:
        settings = {}
    # A save of gpt2kit's that was killed may have left its config.json with no weights.
    has_model = "gpt2kit" in settings or LocalFolder(folder).find(*WEIGHTS)
    if files and not (has_model and describes_gpt2(settings)):
        raise ArgumentError(
            f"{files[-1]} would be lost, and is not a GPT-2 model's: move it, or name another folder"
        )


def save_model(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a model into `folder`, in place of the one there. Call `check_replaceable` first.

    Wherever the process is killed, the folder holds one whole model or none, never a mixture of two.
    """
    with staging_folder(folder) as staging:
        new = staging / "new"
        _write_folder(checkpoint, new)
        flush_to_disk(new)
        old_files = _model_files(folder)
        new_files = _model_files(new)
        weights, *side_files = new_files
        same_names = [file.name for file in old_files] == [file.name for file in new_files]
        if same_names and all(file.read_bytes() == (folder / file.name).read_bytes() for file in side_files):
            rename(weights, folder / weights.name)
            return
        # The old weights go first and the new ones come last.
        moves = [(file, staging / file.name) for file in old_files]
        moves += [(file, folder / file.name) for file in reversed(new_files)]
        rename_all(moves)


def _model_files(folder: Path) -> list[Path]:
    """The files of the model that transformers would open here: its weights first, and config.json last."""
    local = LocalFolder(folder)
    names = []
    if weights := local.find(*WEIGHTS):
        names += [weights.name, *shard_names(weights)]
    if local.find("vocab.json") and local.find("merges.txt"):
        names += ["vocab.json", "merges.txt"]
    with suppress(CheckpointError):  # a damaged model may be replaced too
        # The name is a common one, so such a file is the model's only if its settings call for it.
        if str(tokenizer_files.read_settings(local).get("tokenizer_class")).startswith("Bert"):
            names.append("vocab.txt")
    return list(filter(None, map(local.find, (*names, *_SIDE_FILES))))


def _write_folder(checkpoint: Checkpoint, folder: Path) -> None:
    """Fill a new folder that transformers opens. `save_model` writes into one that is in use."""
    config = checkpoint.config
    folder.mkdir(parents=True, exist_ok=True)
    if checkpoint.has_tokenizer:
        tokenizer_files.write(checkpoint.tokenizer, folder, config.context_length)
    token_ids = _token_ids(checkpoint)
    settings = to_settings(checkpoint, with_tokenizer=checkpoint.has_tokenizer)
    write_json(folder / "config.json", settings | token_ids)
    if not config.n_labels:
        write_json(folder / GENERATION_CONFIG, {**checkpoint.generation_config, **token_ids})

    head = "score.weight" if config.n_labels else "lm_head.weight"
    tensors = export(config, checkpoint.tensors, OPENAI, in_by_out=True)
    saved = {name: head if name == "lm_head.weight" else f"transformer.{name}" for name in tensors}
    write_safetensors(
        folder / "model.safetensors",
        {saved[name]: shape for name, shape in tensors.shapes.items()},
        (tensors[name] for name in tensors.shapes),
    )


def _token_ids(checkpoint: Checkpoint) -> dict[str, int | list[int] | None]:
    ends = list(checkpoint.eos_ids)
    pads = stated_ids(checkpoint.generation_config, "pad_token_id", checkpoint.config.vocab_size)
    if checkpoint.labels and checkpoint.trained_by == "gpt2kit" and checkpoint.has_tokenizer:
        # transformers reads a label at the last token that is not padding, and gpt2kit trains the very last.
        tokenizer = checkpoint.tokenizer
        pads = [pad for pad in (tokenizer.pad_id, *ends) if pad not in (NO_TOKEN, *tokenizer.suffix_ids)]
    if checkpoint.pad_to:  # the label is read at the last padding token, which transformers must not skip
        pads = []
    return {
        "bos_token_id": None if checkpoint.bos_id == NO_TOKEN else checkpoint.bos_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": pads[0] if pads else None,
    }


def textbook_config(config: GPTConfig) -> dict[str, Any]:
    """The dict that builds the book's GPTModel for a file written as "textbook"."""
    keys = ("vocab_size", "context_length", "emb_dim", "n_heads", "n_layers", "drop_rate", "qkv_bias")
    return {key: getattr(config, key) for key in keys}


def _write_textbook(checkpoint: Checkpoint, path: Path) -> None:
    """A state dict that the book's GPTModel loads strictly, stored masks and all."""
    config = checkpoint.config
    fixed = {"activation": "gelu_tanh", "inner_dim": 4 * config.emb_dim, "norm_eps": 1e-5}
    for setting, value in fixed.items():
        if getattr(config, setting) != value:
            raise CheckpointError(
                f"the book's GPTModel always has {setting} {value}, and {checkpoint.name} has "
                f"{getattr(config, setting)}: convert it to hf instead"
            )
    require_extra("torch", "Writing the book's format")
    require_memory(4 * config.n_parameters, checkpoint.name)
    import torch

    state: Any = OrderedDict(
        (name, torch.from_numpy(tensor.copy(order="C"))) for name, tensor in checkpoint.tensors.items()
    )
    # torch keeps a dict for each module here, and a strict load ignores what it does not know in them.
    settings = to_settings(checkpoint, with_tokenizer=False)
    state._metadata = {"": {**checkpoint.generation_config, **settings}}
    state.setdefault("out_head.weight", state["tok_emb.weight"])
    if config.n_labels:  # the book gives a classifier's head a bias
        state["out_head.bias"] = torch.zeros(config.n_labels)
    mask = torch.ones(config.context_length, config.context_length).triu(1)
    state |= {f"trf_blocks.{i}.att.mask": mask for i in range(config.n_layers)}
    try:
        torch.save(state, path)
    except RuntimeError as error:
        raise CheckpointError(f"cannot write the weights ({error}): check the space on the disk") from None


def _write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    """Write the model and its tokenizer for llama.cpp, or refuse one that llama.cpp cannot run."""
    require_extra("gguf", "Writing GGUF")
    import gguf

    _check_llama_cpp_can_run(checkpoint)
    config = checkpoint.config
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_name(Path(checkpoint.name).name or "gpt2")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config.n_layers)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.emb_dim)
    writer.add_feed_forward_length(config.inner_dim)
    writer.add_head_count(config.n_heads)
    writer.add_layer_norm_eps(config.norm_eps)
    n_tokens = _add_vocabulary(writer, checkpoint)

    tensors = export(config, checkpoint.tensors, GGUF, in_by_out=False)
    # llama.cpp would sample rows that only pad the vocabulary, so they are left out.
    per_token = {GGUF.name("tok_emb.weight"), GGUF.name("out_head.weight")}
    shapes = {
        name: (n_tokens, shape[1]) if name in per_token else shape for name, shape in tensors.shapes.items()
    }
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), 4 * int(np.prod(shape)))
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, shape in shapes.items():
            writer.write_tensor_data(tensors[name][: shape[0]])


def _check_llama_cpp_can_run(checkpoint: Checkpoint) -> None:
    """Its GPT-2 is fixed in ways that a file cannot change, and it would answer wrongly without a word."""
    config = checkpoint.config
    tokenizer = checkpoint.tokenizer
    obstacle = None
    if config.n_labels:
        obstacle = "is a classifier"
    elif config.activation == "relu":
        obstacle = "uses ReLU"
    elif not (tokenizer.is_byte_level and tokenizer.splits_like_gpt2) or tokenizer.eos_id == NO_TOKEN:
        obstacle = "has a tokenizer that does not work as GPT-2's does"
    elif len(tokenizer.eos_ids) > 2 or len(tokenizer.prefix_ids) > 1:
        obstacle = "has over two end tokens, or several start tokens"
    if obstacle:
        raise CheckpointError(
            f"{checkpoint.name} {obstacle}, which llama.cpp's GPT-2 cannot run: convert it to hf instead"
        )


def _add_vocabulary(writer: Any, checkpoint: Checkpoint) -> int:
    """Returns the number of tokens."""
    from gguf import TokenType

    tokenizer = checkpoint.tokenizer
    ids = range(min(tokenizer.vocab_size, checkpoint.config.vocab_size))
    added = {
        number: TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        for number, token in tokenizer.backend.get_added_tokens_decoder().items()
    }
    merges = json.loads(tokenizer.backend.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([tokenizer.backend.id_to_token(i) or f"[unused {i}]" for i in ids])
    writer.add_token_types([added.get(i, TokenType.NORMAL) for i in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eos_id)
    if len(tokenizer.eos_ids) > 1:
        writer.add_eot_token_id(tokenizer.eos_ids[1])  # "end of turn", at which llama.cpp also stops
    writer.add_add_bos_token(bool(tokenizer.prefix_ids))
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
    return len(ids)


_WRITERS = {"hf": _write_folder, "textbook": _write_textbook, "gguf": _write_gguf}
