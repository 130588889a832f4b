"""Each format is tested in the program that it is for."""

import ast
import dataclasses
import itertools
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from checkpoints.foreign import TOKENS, as_linear_layers, assert_same_logits, book_model, logits
from checkpoints.tokenizer_kinds import save_tokenizer
from llms_from_scratch import ch04
from support import run_python, tiny_oracle
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import gpt2kit
from gpt2kit.checkpoints import open_checkpoint, save_checkpoint
from gpt2kit.modules import checkpoint_of
from gpt2kit.system.atomic import atomic_path


@pytest.mark.parametrize("qkv_bias", [False, True])
def test_transformers_opens_hf(cli, tmp_path, qkv_bias):
    book = book_model(vocab_size=50257, qkv_bias=qkv_bias)
    torch.save(book.state_dict(), tmp_path / "book.pth")
    assert cli("convert", tmp_path / "book.pth", tmp_path / "hf", "--to", "hf", "--n-heads", 3)[0] == 0
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(theirs, book)
    assert_same_logits(tmp_path / "hf", book)
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").encode("Fine.<|endoftext|>") == [34389, 13, 50256]


def test_labels_and_templates_are_kept(tmp_path):
    book = book_model()
    book.out_head = torch.nn.Linear(12, 2)
    template = {"prompt": "Q: {instruction}"}
    save_checkpoint(
        dataclasses.replace(checkpoint_of(book, pad_to=0), labels=("no", "sí"), template=template), tmp_path
    )
    theirs = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    np.testing.assert_allclose(logits(theirs), logits(book)[-1], atol=1e-5)
    assert theirs.config.id2label == {0: "no", 1: "sí"}
    assert (open_checkpoint(tmp_path).labels, open_checkpoint(tmp_path).template) == (("no", "sí"), template)


def test_the_book_loads_textbook_strictly(cli, saved, oracle, tmp_path):
    _, output, _ = cli("convert", saved, tmp_path / "out.pth")
    book = ch04.GPTModel(ast.literal_eval(output.partition("GPTModel")[2])).eval()
    book.load_state_dict(torch.load(tmp_path / "out.pth", weights_only=True), strict=True)
    assert_same_logits(book, oracle)
    assert open_checkpoint(tmp_path / "out.pth").config == open_checkpoint(saved).config


def test_the_gguf_library_reads_gguf(tmp_path):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(["a t t t"], special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save(str(tmp_path / "tokenizer.json"))
    oracle = tiny_oracle(vocab_size=320, tie_word_embeddings=False)
    save_checkpoint(checkpoint_of(oracle, tokenizer=tmp_path), tmp_path / "tiny.gguf")

    reader, names = gguf.GGUFReader(tmp_path / "tiny.gguf"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, 2)
    expected = {names.get_name(name, (".weight", ".bias")): t for name, t in as_linear_layers(oracle).items()}
    assert {tensor.name for tensor in reader.tensors} == set(expected)
    for tensor in reader.tensors:  # rows that pad the vocabulary are gone
        np.testing.assert_array_equal(tensor.data, expected[tensor.name][: trained.get_vocab_size()])
    assert reader.fields["gpt2.attention.head_count"].contents() == 3
    assert reader.fields["tokenizer.ggml.merges"].contents() == ["Ġ t"]
    assert reader.fields["tokenizer.ggml.tokens"].contents(0) == "<|endoftext|>"


LLAMA_CPP = """
import json, sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
model.eval(json.loads(sys.argv[2]))
tokens = model.tokenize("Fine.\\n\\nNext 🦉<|endoftext|>".encode(), special=True)
print(json.dumps([model.scores[: model.n_tokens].tolist(), tokens]))
"""


@pytest.mark.parametrize("tied", [True, False])
def test_llama_cpp_runs_gguf(tied, tmp_path, tiktoken_gpt2):
    python = os.environ.get("GPT2KIT_LLAMA_PYTHON") or (find_spec("llama_cpp") and sys.executable)
    if not python:
        pytest.skip("llama-cpp-python is not installed, and GPT2KIT_LLAMA_PYTHON is not set")
    oracle = tiny_oracle(vocab_size=50304, n_embd=64, n_head=2, tie_word_embeddings=tied)
    save_checkpoint(checkpoint_of(oracle), path := tmp_path / "tiny.gguf")
    theirs, tokens = json.loads(subprocess.check_output([python, "-c", LLAMA_CPP, path, str(TOKENS)]))
    np.testing.assert_allclose(theirs, logits(oracle)[:, :50257], atol=0.02)  # its cache and GELU are float16
    assert tokens == tiktoken_gpt2.encode("Fine.\n\nNext 🦉<|endoftext|>", allowed_special="all")


@pytest.mark.parametrize("name", ["out.pth", "out.gguf"])
def test_what_a_format_cannot_express_is_refused(name, tmp_path):
    checkpoint = checkpoint_of(tiny_oracle(n_embd=12, activation_function="relu"))
    with pytest.raises(gpt2kit.Error, match="convert it to hf instead"):
        save_checkpoint(checkpoint, tmp_path / name)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["hf", "out.pth", "out.gguf"])
def test_a_failed_conversion_leaves_nothing(cli, tensorflow_folder, tmp_path, name):
    data = next(tensorflow_folder.glob("*.data-*"))
    data.write_bytes(data.read_bytes()[:-1] + b"\0")
    status, _, error = cli("convert", save_tokenizer("pair", tensorflow_folder), tmp_path / name)
    assert status == 1 and "fails its checksum" in error
    assert [path.name for path in tmp_path.iterdir()] == ["models"]


def test_nothing_is_overwritten_unasked(cli, saved, oracle):
    assert "already exists" in cli("convert", saved, saved)[2]
    assert cli("convert", saved, saved, "--overwrite")[0] == 0
    assert_same_logits(saved, oracle)
    (saved / "notes.txt").write_text("mine")
    assert "is a file" in cli("convert", saved, saved / "notes.txt", "--overwrite")[2]
    assert "is a folder" in cli("convert", saved, saved, "--overwrite", "--to", "gguf")[2]
    assert "the formats are hf, textbook, gguf" in cli("convert", saved, saved / "new", "--to", "onnx")[2]
    assert (saved / "notes.txt").read_text() == "mine"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_overwriting_replaces_one_model_and_keeps_the_rest(cli, saved, oracle, tmp_path):
    out = tmp_path / "out"
    tiny_oracle(seed=1, vocab_size=40).save_pretrained(out, max_shard_size="80KB")
    (out / "added_tokens.json").write_text("{}")
    others = ["model_best_backup.safetensors", "model-epoch3.safetensors", "pytorch_model.bin", "vocab.txt"]
    for name in others:
        (out / name).write_text(name)
    assert cli("convert", saved, out, "--overwrite")[0] == 0
    assert set(contents(out)) == {*others, "config.json", "generation_config.json", "model.safetensors"}
    assert all((out / name).read_text() == name for name in others)
    assert_same_logits(out, oracle)


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": '{"theme": "dark"}'},
        {"vocab.json": "{}", "merges.txt": "a b"},
        {"config.json": '{"model_type": "bert"}', "model.safetensors": "another kind"},
        {"config.json": '{"model_type": "gpt2"}', "tokenizer.json": "and no weights"},
        {"model.safetensors": "and no config"},
        {"adapter_config.json": "{}"},
    ],
    ids=str,
)
def test_overwriting_is_refused_where_no_gpt2_owns_the_files(cli, saved, tmp_path, files):
    (out := tmp_path / "out").mkdir()
    for name, content in files.items():
        (out / name).write_text(content)
    status, _, error = cli("convert", saved, out, "--overwrite")
    assert status == 1 and "name another folder" in error
    assert contents(out) == {name: content.encode() for name, content in files.items()}


@pytest.mark.parametrize("renames", range(6))
@pytest.mark.parametrize("just_after", [False, True])
def test_an_interrupted_overwrite_keeps_the_old_model(saved, monkeypatch, renames, just_after):
    before = contents(saved)
    replace, count = Path.replace, itertools.count()

    def interrupted(source, destination):
        if next(count) == renames:
            if just_after:
                replace(source, destination)
            raise KeyboardInterrupt
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(open_checkpoint(saved), saved, overwrite=True)
    assert contents(saved) == before


KILLED_WRITER = """
import os, sys
from gpt2kit.system.atomic import atomic_path
with atomic_path(sys.argv[1]) as path:
    path.write_text("half")
    os._exit(0)
"""


def test_a_killed_writers_copy_is_cleared_and_a_live_ones_is_not(tmp_path):
    with atomic_path(tmp_path / "slow") as slow:
        slow.write_text("slow")
        run_python("-c", KILLED_WRITER, tmp_path / "killed")
        assert len(list(tmp_path.iterdir())) == 2
        with atomic_path(tmp_path / "quick") as quick:
            quick.write_text("quick")
    assert contents(tmp_path) == {"slow": b"slow", "quick": b"quick"}


def test_an_interrupted_replacement_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "file", overwrite=True) as path:
        path.write_text("new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(gpt2kit.Error, match="already exists"), atomic_path(tmp_path / "file") as path:
        path.write_text("ours")
        (tmp_path / "file").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]
