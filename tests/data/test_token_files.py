import numpy as np
import pandas as pd
import pytest
import torch

from gpt2kit.data import token_files
from gpt2kit.data.token_files import read_token_file
from gpt2kit.data.token_ids import as_token_ids, is_token_ids
from gpt2kit.errors import ArgumentError, DataError

IDS = np.array([50256, 464, 3290, 0, 13, 198, 40, 716, 257])


def llmc(ids, magic=20240520, count=None):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, count or len(ids)
    return header.tobytes() + ids.tobytes()


def npy(tmp_path, array):
    np.save(tmp_path / "ids.npy", array)
    return tmp_path / "ids.npy"


def test_every_format_is_mapped(save, tmp_path):
    for path in [
        save(IDS.astype("<u2").tobytes(), "nano.bin"),
        save(llmc(IDS.astype("<u2")), "llmc.BIN"),
        save(llmc(IDS.astype("<u4"), 20240801), "wide.bin"),
        npy(tmp_path, IDS.astype(np.int32)),
    ]:
        ids = read_token_file(path, 50257)
        assert ids.tolist() == IDS.tolist()
        assert isinstance(ids, np.memmap)
        assert not ids.flags.writeable


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", b"", "is empty"),
        ("a.bin", b"abc", "odd number"),
        ("a.bin", IDS.astype("<i4").tobytes(), "more than 16 bits"),
        ("a.bin", IDS.astype("<i8").tobytes(), "more than 16 bits"),
        ("a.bin", llmc(IDS.astype("<u2"), count=20), "the 20 tokens that its header states"),
        ("a.bin", b"\xff" * 4, "token id 65535 is outside"),
        ("a.npy", b"not an array", "not a whole NumPy array"),
    ],
    ids=range(7),
)
def test_bad_files(save, name, content, message):
    with pytest.raises(DataError, match=message):
        read_token_file(save(content, name), 50257)


@pytest.mark.parametrize("array", [IDS.reshape(3, 3), IDS / 2, IDS[:0], np.array([{}])], ids=range(4))
def test_an_array_that_is_not_ids(tmp_path, array):
    with pytest.raises(DataError, match="token ids"):
        read_token_file(npy(tmp_path, array))


def test_a_file_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "MAX_BYTES", 100)
    with pytest.raises(DataError, match="larger than"):
        read_token_file(npy(tmp_path, IDS))


def test_ids_are_told_from_texts():
    for ids in ([1, 2], (1, 2), range(1, 3), np.array([1, 2]), torch.tensor([1, 2]), pd.Series([1, 2])):
        assert is_token_ids(ids)
        assert as_token_ids(ids, 3).tolist() == [1, 2]
    for other in ("12", b"12", [], ["a"], [[1]], np.ones((2, 2)), np.array(["a"]), pd.Series(["a"], [5])):
        assert not is_token_ids(other)


@pytest.mark.parametrize("ids", [[1, True], [1, 2.0], [1, "a"], [-1], [3], [10**30], np.array([1.0])])
def test_bad_ids(ids):
    with pytest.raises(ArgumentError, match="token id"):
        as_token_ids(ids, 3)
