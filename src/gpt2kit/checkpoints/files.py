"""Opening a model's files, and saying what is wrong with one that is not what its name promises."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpt2kit.errors import CheckpointError

_LARGEST_SIDE_FILE = 256 << 20  # the largest vocabularies in use take a tenth of this


def first_bytes(path: Path) -> bytes:
    """The start of a file, unless it is one of the things that a failed download leaves behind."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing: copy or download it again")
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        raise CheckpointError(f"{path} is empty: download it again")
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself: run 'git lfs pull' there")
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", start, re.IGNORECASE):
        raise CheckpointError(f"{path} is an HTML or XML page saved in the file's place: download it again")
    return start


def damaged(path: Path, detail: object) -> CheckpointError:
    """The error for a file that cannot be parsed. `detail` says how, and may be an exception."""
    summary = str(detail).strip().partition("\n")[0][:120]
    is_cached = path.is_symlink() and "snapshots" in path.parts
    remedy = f"delete {path.resolve()} to have it fetched again" if is_cached else "download or copy it again"
    return CheckpointError(f"{path} is damaged or cut short ({summary}): {remedy}")


def read_side_file(path: Path, limit: int = _LARGEST_SIDE_FILE) -> bytes:
    """All of a file that is small beside the weights: settings, an index or a vocabulary."""
    first_bytes(path)
    if path.stat().st_size > limit:
        raise damaged(path, f"it is over {limit >> 20} MB, far more than any GPT-2 needs")
    return path.read_bytes()


def read_json(path: Path | None) -> dict[str, Any]:
    """A file's JSON object; an empty one for no file."""
    if path is None:
        return {}
    try:
        content = json.loads(read_side_file(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"not JSON: {error}") from None
    if not isinstance(content, dict):
        raise damaged(path, "not a JSON object")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write settings as transformers does."""
    path.write_bytes(json.dumps(content, indent=2).encode() + b"\n")
