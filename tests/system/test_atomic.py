"""Replacing a file that another program has open, which Windows does not allow."""

import sys
import threading

import pytest

from gpt2kit.system.atomic import atomic_path


@pytest.fixture
def path(tmp_path):
    (tmp_path / "run.json").write_bytes(b"old")
    return tmp_path / "run.json"


def write_new(path):
    with atomic_path(path, overwrite=True) as new:
        new.write_bytes(b"new")


def test_a_file_that_is_open_for_a_moment_is_replaced(path):
    with path.open("rb") as reader:  # as a virus scanner does
        threading.Timer(0.3, reader.close).start()
        write_new(path)
    assert path.read_bytes() == b"new"


@pytest.mark.skipif(sys.platform != "win32", reason="other systems replace an open file")
def test_a_file_that_stays_open_is_kept(path):
    with path.open("rb"), pytest.raises(PermissionError):
        write_new(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
