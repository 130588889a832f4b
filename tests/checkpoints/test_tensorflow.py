import contextlib
import json
import shutil
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints.foreign import assert_same_logits
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from llms_from_scratch import ch04, ch05
from safetensors import safe_open

import gpt2kit
from gpt2kit import textbook
from gpt2kit.checkpoints import describe, open_checkpoint
from gpt2kit.checkpoints.formats import tensorflow
from gpt2kit.checkpoints.saving import textbook_config

TINY = Path(__file__).with_name("tensorflow_tiny")
DATA, INDEX = "model.ckpt.data-00000-of-00001", "model.ckpt.index"
TABLE = (TINY / INDEX).read_bytes()


def read_all(source):
    return dict(open_checkpoint(source).tensors)


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 0x10
    path.write_bytes(content)


def test_params_are_what_tensorflow_reads():
    settings, params = textbook.download_and_load_gpt2(TINY.name, TINY.parent)
    assert settings == json.loads((TINY / "hparams.json").read_text())
    assert set(params) == {"blocks", "wte", "wpe", "g", "b"}
    for name, expected in np.load(TINY / "expected.npz").items():
        found = params
        for key in name.removeprefix("ln_f/").split("/"):
            found = found["blocks"][int(key[1:])] if key[0] == "h" else found[key]
        np.testing.assert_array_equal(found, expected.squeeze(), strict=True)


@pytest.mark.parametrize("name", ["", "model.ckpt", INDEX, DATA, "checkpoint", "hparams.json"])
def test_any_of_its_names_gives_the_books_logits(name):
    book = ch04.GPTModel(textbook_config(describe(TINY).config)).eval()
    ch05.load_weights_into_gpt(book, textbook.download_and_load_gpt2(TINY.name, TINY.parent)[1])
    assert_same_logits(TINY / name, book)


def test_checksums_with_the_librarys_pure_python_fallback(monkeypatch):
    from google_crc32c import python

    expected = read_all(TINY)
    monkeypatch.setattr("google_crc32c.value", python.value)
    monkeypatch.setattr("google_crc32c.implementation", "python")
    np.testing.assert_equal(read_all(TINY), expected)


def test_writing_to_params_leaves_the_file_alone(tensorflow_folder):
    textbook.download_and_load_gpt2("tiny", tensorflow_folder.parent)[1]["wte"][:] = 0
    assert (tensorflow_folder / DATA).read_bytes() == (TINY / DATA).read_bytes()


@pytest.mark.parametrize(
    ("named", "expected"),
    [("/content/run1/model-9", 9), (r"C:\\Users\\me\\run1\\model-9", 9), ("model-5", 156), (None, 156)],
)
def test_the_latest_of_a_runs_checkpoints(tensorflow_folder, named, expected):
    for name in (INDEX, DATA):
        for step in (9, 156):
            shutil.copyfile(TINY / name, tensorflow_folder / name.replace(".ckpt", f"-{step}"))
    (tensorflow_folder / "checkpoint").unlink()
    if named:
        (tensorflow_folder / "checkpoint").write_text(f'model_checkpoint_path: "{named}"\n', newline="\r\n")
    assert textbook.latest_checkpoint(tensorflow_folder) == str(tensorflow_folder / f"model-{expected}")
    assert len(read_all(tensorflow_folder)) == 36


def test_without_hparams_the_heads_are_asked_for(tensorflow_folder):
    (tensorflow_folder / "hparams.json").unlink()
    with pytest.raises(ValueError, match="n_heads"):
        open_checkpoint(tensorflow_folder)
    assert open_checkpoint(tensorflow_folder, n_heads=2).config == open_checkpoint(TINY).config


def test_a_flipped_byte_in_any_weight_names_the_file(tensorflow_folder):
    for name in np.load(TINY / "expected.npz"):
        entry = tensorflow.read_index(TABLE)[1][f"model/{name}"]
        flip(tensorflow_folder / DATA, entry.offset + entry.size - 1)
        with pytest.raises(gpt2kit.Error, match=f"{DATA} is damaged .*{name} fails its checksum"):
            read_all(tensorflow_folder)
        with pytest.raises(gpt2kit.Error, match=f"{DATA} is damaged"):
            textbook.download_and_load_gpt2("tiny", tensorflow_folder.parent)
        shutil.copyfile(TINY / DATA, tensorflow_folder / DATA)


def test_every_flipped_byte_of_the_index_is_caught():
    for position in range(len(TABLE)):
        with pytest.raises(ValueError):
            tensorflow.read_index(TABLE[:position] + bytes([TABLE[position] ^ 0x10]) + TABLE[position + 1 :])


@pytest.mark.parametrize("name", [INDEX, DATA])
@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "missing"), (500, "cut short"), (b"<html>", "HTML"), (b"version https://git-lfs.github", "LFS")],
)
def test_a_bad_file_is_named(tensorflow_folder, name, content, message):
    (tensorflow_folder / name).unlink()
    if content:
        (tensorflow_folder / name).write_bytes(
            (TINY / name).read_bytes()[:500] if content == 500 else content
        )
    with pytest.raises(gpt2kit.Error, match=f"{name} .*{message}"):
        open_checkpoint(tensorflow_folder / (INDEX if name == DATA else DATA))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def table_of(records, pointers=1):
    """An index with right checksums around any bytes, so that they reach the parser."""

    def block(content):
        content += struct.pack("<IIB", 0, 1, 0)
        return content + struct.pack("<I", tensorflow.checksum(content))

    first, metadata = block(records), block(b"")
    handle = varint(0) + varint(len(first) - 5)
    last = block((b"\0\1" + varint(len(handle)) + b"z" + handle) * pointers)
    places = (len(first), len(metadata) - 5, len(first + metadata), len(last) - 5)
    return first + metadata + last + b"".join(map(varint, places)).ljust(40, b"\0") + TABLE[-8:]


def tiny_records():
    end = next(
        size
        for size in range(len(TABLE))
        if struct.pack("<I", tensorflow.checksum(TABLE[:size])) == TABLE[size : size + 4]
    )
    return TABLE[: end - 5 - 4 * struct.unpack_from("<I", TABLE, end - 5)[0]]


RECORDS = tiny_records()
edits = st.lists(
    st.tuples(st.integers(0, len(RECORDS)), st.integers(0, 2), st.binary(max_size=2)), max_size=3
)


def edited(changes):
    records = RECORDS
    for position, removed, inserted in changes:
        records = records[:position] + inserted + records[position + removed :]
    return records


@pytest.fixture(scope="module")
def fuzzed_folder(tmp_path_factory):
    folder = shutil.copytree(TINY, tmp_path_factory.mktemp("fuzz") / "model")
    (folder / INDEX).write_bytes(table_of(RECORDS))
    assert len(read_all(folder)) == 36  # so the fuzzer starts from an index that works
    return folder


@settings(max_examples=300)
@given(
    table=(edits.map(edited) | st.binary()).map(table_of) | st.binary().map(lambda start: start + TABLE[-48:])
)
def test_any_index_gives_a_result_or_an_error(fuzzed_folder, table):
    (fuzzed_folder / INDEX).write_bytes(table)
    with contextlib.suppress(gpt2kit.Error):
        checkpoint = open_checkpoint(fuzzed_folder)
        assert {name: t.shape for name, t in checkpoint.tensors.items()} == checkpoint.config.tensor_shapes()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (table_of(RECORDS, pointers=1000), "overlap"),
        (table_of(b"".join(varint(i) + b"\1\0a" for i in range(5000))), "name is malformed"),
        (table_of(b"\0\1\0a" * 21_000), "over 20000 tensors"),
        (bytes(3 << 20), "over 2 MB"),
    ],
    ids=["repeated block", "growing names", "many entries", "large"],
)
def test_an_index_cannot_ask_for_unbounded_work(tensorflow_folder, table, message):
    (tensorflow_folder / INDEX).write_bytes(table)
    tracemalloc.start()
    with pytest.raises(gpt2kit.Error, match=message):
        open_checkpoint(tensorflow_folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize(
    ("folder", "parameters"),
    [("openai/355M", 354_823_168), ("openai/1558M", 1_557_611_200), ("gpt-2-simple-run", 124_439_808)],
)
def test_published_indexes(data, cli, folder, parameters):
    record = json.loads(cli("info", data / folder, "--json")[1])
    assert (record["format"], record["n_parameters"]) == ("TensorFlow", parameters)


@pytest.mark.weights
def test_openais_124m(data, tmp_path, tiktoken_gpt2):
    """Its data file is the Hub's tensors in the order of their names; OpenAI's own sums vouch for that."""
    folder = shutil.copytree(data / "openai" / "124M", tmp_path / "124M", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    with safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "np") as hub:
        names = [name for name in hub.keys() if not name.endswith(".attn.bias")]  # noqa: SIM118
        with (folder / DATA).open("wb") as file:
            file.writelines(hub.get_tensor(name).data for name in sorted(names))
    original, converted = open_checkpoint(folder), open_checkpoint("124M")
    assert original.config == converted.config
    for name, tensor in original.tensors.items():
        assert np.array_equal(tensor.view(np.uint32), converted.tensors[name].view(np.uint32)), name

    with torch.device("meta"):
        book = ch04.GPTModel(textbook_config(original.config)).eval()
    for block in book.trf_blocks:
        block.att.mask = torch.ones(8, 8).triu(1)
    ch05.load_weights_into_gpt(book, textbook.download_and_load_gpt2("124M", tmp_path)[1])
    tokens = ch04.generate_text_simple(
        book, ch05.text_to_token_ids("Every effort moves you", tiktoken_gpt2), 2, 1024
    )
    assert ch05.token_ids_to_text(tokens, tiktoken_gpt2) == "Every effort moves you forward."
    shutil.rmtree(folder, ignore_errors=True)
