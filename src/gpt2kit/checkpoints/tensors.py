"""Tensors as files hold them, each read only when it is asked for, and the hash that identifies them."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from gpt2kit.errors import CheckpointError
from gpt2kit.system.disk_cache import LazyMapping, cached_json, digest, source_digest
from gpt2kit.system.locks import fork_safe_cached_property

Floats = NDArray[np.float32]
Shape = tuple[int, ...]
# By safetensors' names. NumPy has no bfloat16, which is the upper half of a float32.
FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
ALL_ROWS = slice(None)
_SAMPLES = 32
_SAMPLE_BYTES = 512
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file system's timestamps


class StoredTensor(Protocol):
    """A tensor whose shape is known, and whose rows can be read as float32."""

    @property
    def shape(self) -> Shape: ...

    def read(self, rows: slice = ALL_ROWS) -> Floats: ...


@dataclass(frozen=True)
class InMemory:
    """A StoredTensor that is an array."""

    array: NDArray[np.floating]

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def read(self, rows: slice = ALL_ROWS) -> Floats:
        return self.array[rows].astype(np.float32, copy=False)


class WeightsFile:
    """A file of tensors. They are read long after it is opened, and must not come from two versions of it.

    They are read, not mapped, unless `map` is called: most callers copy each tensor into a layout of
    their own, and the mapped pages would count as memory in use beside that copy.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.version = file_version(path)
        self.mapping: NDArray[np.uint8] | None = None
        self._hash: str | None = None

    def map(self) -> None:
        """From now on give views of the file. Writing to one changes only this process's copy."""
        self.mapping = np.asarray(np.memmap(self.path, np.uint8, mode="c"))

    def array(self, dtype: np.dtype, count: int, offset: int) -> NDArray[np.generic]:
        """`count` values, from the byte `offset` on."""
        self.check_unchanged()
        if self.mapping is not None and offset % dtype.itemsize == 0:
            return self.mapping[offset : offset + count * dtype.itemsize].view(dtype)
        return np.fromfile(self.path, dtype, count, offset=offset)

    def check_unchanged(self) -> None:
        """Raise CheckpointError if the file is not the one that was opened."""
        version = file_version(self.path)
        if version == self.version:
            return
        # A new owner, link or timestamp makes a new version too.
        if not (version and self._hash and content_hash(self.path, version) == self._hash):
            raise CheckpointError(f"{self.path} has changed since the model was opened: load it again")
        self.version = version

    def content_hash(self) -> str | None:
        """A hash of the file as it was when opened. None if it was not there."""
        if self._hash is None and self.version:
            found = content_hash(self.path, self.version)
            self.check_unchanged()
            self._hash = found
        return self._hash


@dataclass(frozen=True)
class InFile:
    """A StoredTensor that lies in a file, from the byte `offset` on."""

    file: WeightsFile
    offset: int
    dtype: str
    shape: Shape
    strides: Shape | None = None  # counted in values, if it does not lie row by row but, say, transposed
    verify: Callable[[NDArray[np.generic]], None] | None = None  # given the whole tensor as it is stored

    def read(self, rows: slice = ALL_ROWS) -> Floats:
        if self.dtype not in FLOAT_TYPES:
            raise not_floats(self.file.path, self.dtype)
        dtype = np.dtype(FLOAT_TYPES[self.dtype])
        raw = self._read_strided(dtype, rows, self.strides) if self.strides else self._read_rows(dtype, rows)
        if self.dtype == "BF16":
            return np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return raw.astype(np.float32, copy=False)

    def _read_rows(self, dtype: np.dtype, rows: slice) -> NDArray:
        start, stop, _ = rows.indices(self.shape[0])
        row_length = math.prod(self.shape[1:])
        offset = self.offset + start * row_length * dtype.itemsize
        raw = self.file.array(dtype, (stop - start) * row_length, offset)
        if self.verify and rows == ALL_ROWS:
            self.verify(raw)
        return raw.reshape(stop - start, *self.shape[1:])

    def _read_strided(self, dtype: np.dtype, rows: slice, strides: Shape) -> NDArray:
        self.file.check_unchanged()
        in_bytes = [stride * dtype.itemsize for stride in strides]
        whole = np.ndarray(self.shape, dtype, np.memmap(self.file.path, mode="r"), self.offset, in_bytes)
        return whole[rows].copy()


class LazyTensors(LazyMapping[Floats]):
    """Reads a tensor each time it is asked for, and keeps none."""

    def __init__(self, readers: dict[str, Callable[[], Floats]], shapes: dict[str, Shape]) -> None:
        super().__init__(readers)
        self.shapes = shapes
        self._files: list[WeightsFile] = []
        self._settings: list[object] = []

    def depend_on(self, files: Sequence[WeightsFile] = (), settings: Sequence[object] = ()) -> None:
        """Record what decides the tensors' values: files, and the settings that they are read by."""
        self._files += files
        self._settings += settings
        vars(self).pop("fingerprint", None)

    def with_reader(self, name: str, reader: Callable[[], Floats]) -> "LazyTensors":
        """A copy, with a fingerprint of its own, in which `reader` gives the tensor `name`."""
        changed = LazyTensors(self.readers | {name: reader}, self.shapes)
        changed.depend_on(self._files, [*self._settings, name])
        return changed

    @fork_safe_cached_property
    def fingerprint(self) -> str | None:
        """A hash of the files' content, the settings and the code that reads them. None with no files."""
        if not self._files:
            return None
        hashes = [file.content_hash() for file in self._files]
        return digest(hashes, self._settings, source_digest("checkpoints/**/*", "config"))


def item_size(dtype: str) -> int:
    """The bytes of one value. safetensors' name for a type ends with its bits, as "BF16" does."""
    return int(dtype.lstrip(ascii_uppercase)) // 8


def not_floats(path: object, dtype: object) -> CheckpointError:
    """The error for weights that are integers."""
    return CheckpointError(
        f"{path} holds weights of type {dtype}: use the model from before it was quantised"
    )


def are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Compared a few rows at a time, so that unequal tensors are hardly read."""
    parts = (slice(start, start + 256) for start in range(0, first.shape[0], 256))
    return first.shape == second.shape and (
        first is second or all(np.array_equal(first.read(part), second.read(part)) for part in parts)
    )


class FileVersion(NamedTuple):
    """What the file system knows of a file. Copying tools restore `modified`, but cannot set `changed`."""

    inode: int
    size: int
    modified: int
    changed: int


def file_version(path: Path) -> FileVersion | None:
    """None for a file that is not there."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return FileVersion(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def content_hash(path: Path, version: FileVersion) -> str:
    """A hash of all the file's bytes. As in git's index, it is remembered for as long as `version` holds."""
    if abs(time.time_ns() - version.changed) < _CLOCK_TICK_NS:
        return _hash_file(path)  # another write within the same tick would leave the same version
    # Windows gives the time of creation as `changed`, so there the samples must show a replacement.
    key = digest("content", str(path.resolve()), version, _hash_samples(path, version.size))
    return cached_json(key, lambda: _hash_file(path))


def _hash_file(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _hash_samples(path: Path, size: int) -> str:
    samples = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        for sample in range(_SAMPLES):
            file.seek(size * sample // _SAMPLES)
            samples.update(file.read(_SAMPLE_BYTES))
    return samples.hexdigest()
