"""PEFT's LoRA adapters, merged into their base's weights as those are read."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpt2kit.checkpoints.files import read_json
from gpt2kit.checkpoints.formats.state_dicts import read_tensors
from gpt2kit.checkpoints.layouts import bare_name
from gpt2kit.checkpoints.sources import Folder, LocalFolder, find_first, resolve
from gpt2kit.checkpoints.tensors import ALL_ROWS, Floats, InMemory, Shape, StoredTensor, WeightsFile
from gpt2kit.checkpoints.weights import Weights
from gpt2kit.errors import CheckpointError, Error

CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
# Each makes an adapter more than a sum of weights.
_REFUSED_SWITCHES = (
    "alora_invocation_tokens", "arrow_config", "ensure_weight_tying", "kasa_config", "layer_replication",
    "monteclora_config", "target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora",
)  # fmt: skip
# The others, such as PiSSA and LoftQ, also change the base, and do not save that change.
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_LORA_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|B\.bias|magnitude_vector)(?:\.weight)?")
# Of a resized layer in modules_to_save, peft also stores the untrained original and a second copy.
_DUPLICATE = re.compile(r"\.(original_module|modules_to_save)\.")
_EMBEDDING, _HEAD = "wte.weight", "lm_head.weight"


def has_weights(folder: Folder) -> bool:
    """Whether an adapter can be read without a request."""
    return bool(folder.at_hand(CONFIG_NAME)) and any(map(folder.at_hand, WEIGHTS_NAMES))


@dataclass(frozen=True)
class _Merged:
    """A StoredTensor: W + scale * B @ A. DoRA then gives each output's weights the length `magnitude`."""

    base: StoredTensor
    a: StoredTensor  # [rank, in]
    b: StoredTensor  # [out, rank]
    magnitude: StoredTensor | None  # [out]
    scale: float
    is_in_by_out: bool

    @property
    def shape(self) -> Shape:
        return self.base.shape

    def read(self, rows: slice = ALL_ROWS) -> Floats:
        left, right = self.b.read(), self.a.read()
        if self.is_in_by_out:
            left, right = right.T, left.T
        if self.magnitude is None:
            return self.base.read(rows) + left[rows] @ (self.scale * right)
        merged = self.base.read() + left @ (self.scale * right)
        lengths = np.linalg.norm(merged, axis=0 if self.is_in_by_out else 1, keepdims=True)
        return (merged * (self.magnitude.read().reshape(lengths.shape) / lengths))[rows]


class Adapter:
    """The adapter in a folder. One that cannot be merged is refused before any weights are fetched."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.settings = read_json(folder.find(CONFIG_NAME))
        refused = [switch for switch in _REFUSED_SWITCHES if self.settings.get(switch)]
        if self.settings.get("peft_type") != "LORA":
            refused.append("peft_type")
        if self.settings.get("init_lora_weights", True) not in _INITIALISATIONS:
            refused.append("init_lora_weights")
        for key, kind in (("alpha_pattern", dict), ("modules_to_save", list)):
            if not isinstance(self.settings.get(key), kind | None):
                refused.append(key)
        if refused:
            raise CheckpointError(
                f"{folder} is an adapter with {refused[0]} {self.settings.get(refused[0])!r}, and gpt2kit "
                "reads only plain LoRA and DoRA: merge it with peft's merge_and_unload, and save that model"
            )

    def locate_base(self) -> Folder:
        """The folder of the model that the adapter was trained on."""
        name = str(self.settings.get("base_model_name_or_path") or "")
        # A relative path starts where the training ran: here, or else most often above the adapter.
        starts = [Path(), *self.folder.path.parents[:2]] if isinstance(self.folder, LocalFolder) else []
        paths = [start / name for start in starts if name and (start / name / "config.json").is_file()]
        try:
            place = resolve(paths[0]) if paths else resolve(name, self.settings.get("revision"))
        except Error:
            raise CheckpointError(
                f"{self.folder} is an adapter for {name!r}, which cannot be found: put that model's files "
                f"beside it, or correct base_model_name_or_path in its {CONFIG_NAME}"
            ) from None
        base = LocalFolder(place) if isinstance(place, Path) else place
        if base != self.folder and base.at_hand(CONFIG_NAME):
            raise CheckpointError(f"{self.folder} is an adapter for another, {base}: merge that one first")
        return base

    def merge_into(self, weights: Weights, is_tied: bool) -> WeightsFile:
        """Change the base's stored tensors, whose head `is_tied` or not. Returns the adapter's file."""
        path = find_first(self.folder, WEIGHTS_NAMES)
        if path is None:
            raise CheckpointError(
                f"{self.folder} has no weights for its adapter: it needs {WEIGHTS_NAMES[0]}"
            )
        file = WeightsFile(path)
        whole: dict[str, StoredTensor] = {}
        updates: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in read_tensors(file)[0].items():
            name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if part := _LORA_PART.fullmatch(name):
                updates.setdefault(part[1], {})[part[2]] = tensor
            elif not _DUPLICATE.search(name):
                whole[name] = tensor
        self._replace_tensors(weights, whole, is_tied)
        for module, parts in updates.items():
            try:
                self._merge_module(weights, module, parts)
            except (KeyError, TypeError, ValueError, re.error):
                raise CheckpointError(
                    f"{path} does not fit {weights.origin} at {module}: check that this is its base"
                ) from None
        weights.origin = f"{weights.origin} with {path.name}"
        return file

    def _replace_tensors(self, weights: Weights, whole: dict[str, StoredTensor], is_tied: bool) -> None:
        """Put the tensors that the adapter holds `whole` in place of the base's."""
        stored = weights.stored
        if is_tied and _EMBEDDING in stored:
            stored.setdefault(_HEAD, stored[_EMBEDDING])  # a change to either one sets them apart
        was_classifier = not _has_row_per_token(weights)
        # modules_to_save trains a copy. Any other tensor is loaded into the base's own, tied or not.
        copied_modules = ("score", *map(str, self.settings.get("modules_to_save") or ()))
        copies = {}
        for name, tensor in whole.items():
            bare = _stored_name(name)
            if bare and name.rpartition(".")[0].endswith(copied_modules):
                copies[bare] = tensor
            elif bare in (_EMBEDDING, _HEAD) and is_tied and not was_classifier:
                stored[_EMBEDDING] = stored[_HEAD] = tensor
            elif bare:
                stored[bare] = tensor
        stored |= copies
        if not (was_classifier or "score.weight" in whole or _has_row_per_token(weights)):
            raise CheckpointError(
                f"{self.folder} has new tokens in only one of the embedding and the output head: "
                "merge it with peft's merge_and_unload, and save that model"
            )

    def _merge_module(self, weights: Weights, module: str, parts: dict[str, StoredTensor]) -> None:
        name = _stored_name(f"{module}.weight") or module
        base = weights.stored[name]
        rank, inputs = parts["A"].shape
        outputs, _ = parts["B"].shape
        is_in_by_out = name in (_EMBEDDING, "wpe.weight") or (name != _HEAD and weights.is_in_by_out)
        expected = (inputs, outputs) if is_in_by_out else (outputs, inputs)
        if base.shape != expected or parts["B"].shape[1] != rank:
            raise ValueError(module)
        scale = self._alpha(module) / (rank**0.5 if self.settings.get("use_rslora") else rank)
        magnitude = parts["magnitude_vector"] if self.settings.get("use_dora") else None
        weights.stored[name] = _Merged(base, parts["A"], parts["B"], magnitude, scale, is_in_by_out)
        if "B.bias" in parts:
            bias = name.replace(".weight", ".bias")
            weights.stored[bias] = InMemory(weights.stored[bias].read() + scale * parts["B.bias"].read())

    def _alpha(self, module: str) -> float:
        for pattern, alpha in (self.settings.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(alpha)
        return float(self.settings.get("lora_alpha", 8))


def _has_row_per_token(weights: Weights) -> bool:
    """Whether the output head is a language model's."""
    return _HEAD not in weights.stored or weights.stored[_HEAD].shape[:1] == (weights.vocab_size,)


def _stored_name(name: str) -> str | None:
    """Weights keeps a classifier's head under the name of a language model's."""
    return _HEAD if name == "score.weight" else bare_name(name)
