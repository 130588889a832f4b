"""Names, paths and downloads. The Hub here is a small server of the test's own."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from checkpoints.foreign import assert_same_logits
from huggingface_hub import constants, file_download, hf_hub_download, hf_hub_url
from peft import LoraConfig, get_peft_model
from support import tiny_oracle

import gpt2kit
from gpt2kit.checkpoints import open_checkpoint
from gpt2kit.checkpoints.sources import resolve


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        server = self.server
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        server.requests.append((self.command, name))
        commit = {"main": "c" * 40, "v1": "1" * 40}.get(revision, revision)
        path = server.folder / {"1" * 40: "first-version"}.get(commit, "") / name
        error = None if path.exists() else "EntryNotFound"
        if len(commit) != 40:
            error = "RevisionNotFound"
        if repository != "/someone/tiny":
            error = "GatedRepo" if repository == "/someone/gated" else "RepoNotFound"
        content = b"" if error else path.read_bytes()
        is_broken = self.command == "GET" and name == server.broken
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        self.send_response({None: 206 if start else 200, "GatedRepo": 403}.get(error, 404))
        if error:
            self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        if not is_broken:
            self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[:100] if is_broken else content[start:])

    do_HEAD = do_GET = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("urllib.request.getproxies", dict)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def point(port):
        address = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # older releases read their own copy
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert hf_hub_url("someone/tiny", "config.json").startswith(address)

    return point


@pytest.fixture
def hub(saved, tiny_folder, point_at):
    shutil.copyfile(tiny_folder / "tokenizer.json", saved / "tokenizer.json")
    (saved / "pytorch_model.bin").write_text("the same weights again")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests, server.broken = saved, [], None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        point_at(server.server_port)
        yield server
        server.shutdown()


def downloads(hub):
    return sorted(name for method, name in hub.requests if method == "GET")


def test_only_what_is_needed_is_fetched_and_only_once(hub, oracle):
    open_checkpoint("someone/tiny")
    assert downloads(hub) == ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    hub.requests.clear()
    assert_same_logits("someone/tiny", oracle)
    assert open_checkpoint("someone/tiny").tokenizer.encode("Fine.") == [34389, 13]
    assert hub.requests == []


def test_a_cache_that_lacks_side_files_is_completed_once(hub, point_at):
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    (hub.folder / "chat_template.jinja").write_text("{{ messages }}")
    for name in ("config.json", "tokenizer.json", "model.safetensors"):  # all that version 0.1 fetched
        hf_hub_download("someone/tiny", name)
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        point_at(never_listening.getsockname()[1])
        assert open_checkpoint("someone/tiny").eos_ids == (0,)
    point_at(hub.server_port)
    checkpoint = open_checkpoint("someone/tiny")
    assert (checkpoint.eos_ids, checkpoint.chat_template) == ((3, 4), "{{ messages }}")
    hub.requests.clear()
    open_checkpoint("someone/tiny")
    assert hub.requests == []


def test_the_fingerprint_survives_copying_the_cache(hub, tmp_path, monkeypatch):
    before = open_checkpoint("someone/tiny").fingerprint
    copy = shutil.copytree(
        tmp_path / "cache", tmp_path / "copy", symlinks=True, copy_function=shutil.copyfile
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(copy))
    assert open_checkpoint("someone/tiny").fingerprint == before


def test_a_download_that_breaks_off_completes_on_a_retry(hub, oracle):
    hub.broken = "model.safetensors"
    with pytest.raises(gpt2kit.Error, match=r"download of model\.safetensors .* try again"):
        open_checkpoint("someone/tiny")
    hub.broken = None
    assert_same_logits("someone/tiny", oracle)


def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub):
    (hub.folder / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(gpt2kit.Error, match="'bert' model"):
        open_checkpoint("someone/tiny")
    assert downloads(hub) == ["config.json"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("someone/else", "someone/else is neither a local path nor a model"),
        ("someone/gated", "is gated: accept its terms"),
        ("someone/tiny@v9", "no branch, tag or commit 'v9'"),
    ],
)
def test_each_refusal_has_its_message(hub, source, message):
    with pytest.raises(gpt2kit.Error, match=message):
        open_checkpoint(source)


def test_a_revision_and_a_subfolder(hub, oracle):
    other = tiny_oracle(seed=1, n_embd=12)
    other.save_pretrained(hub.folder / "first-version" / "runs" / "a")
    (hub.folder / "tokenizer.json").rename(hub.folder / "first-version" / "tokenizer.json")
    assert_same_logits("someone/tiny", oracle)
    assert_same_logits("someone/tiny@v1/runs/a", other)
    hub.requests.clear()
    again = open_checkpoint("someone/tiny", revision="v1", subfolder="runs/a")
    assert again.fingerprint == open_checkpoint(hub.folder, subfolder="first-version/runs/a").fingerprint
    assert again.tokenizer.encode("Fine.") == [34389, 13]
    assert hub.requests == []
    with pytest.raises(gpt2kit.Error, match="only the Hub has revisions"):
        open_checkpoint(hub.folder, revision="v1")
    with pytest.raises(gpt2kit.Error, match="subfolder must be a name"):
        open_checkpoint("someone/tiny", subfolder="../else")


@pytest.mark.parametrize("beside_base", [False, True])
def test_an_adapter_on_the_hub(hub, oracle, beside_base):
    model = get_peft_model(oracle, LoraConfig(init_lora_weights=False, fan_in_fan_out=True))
    model.peft_config["default"].base_model_name_or_path = "someone/tiny"
    model.save_pretrained(hub.folder if beside_base else hub.folder / "lora", save_embedding_layers=False)
    source = "someone/tiny" if beside_base else "someone/tiny/lora"
    assert_same_logits(source, model.eval())
    hub.requests.clear()
    assert open_checkpoint(source).tokenizer.encode("Fine.") == [34389, 13]
    assert hub.requests == []


def test_a_model_that_transformers_cached_as_gpt2(hub, oracle, tmp_path):
    cache = tmp_path / "cache" / "models--gpt2"
    shutil.copytree(hub.folder, cache / "snapshots" / ("a" * 40))
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("a" * 40)
    assert_same_logits("124M", oracle)
    assert open_checkpoint("gpt2").tokenizer.encode("Fine.") == [34389, 13]
    assert hub.requests == []


def test_offline_mode_is_named(hub, tmp_path):
    settings = os.environ | {
        "HF_ENDPOINT": constants.ENDPOINT,
        "HF_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-m", "gpt2kit", "info", "someone/tiny"]
    error = subprocess.run(command, env=settings, capture_output=True, text=True).stderr
    assert "not cached and offline mode is on" in error
    assert hub.requests == []


def test_a_proxy_that_fails_is_named_without_its_password(hub, tmp_path):
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        settings = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        settings["HTTP_PROXY"] = f"http://me:secret@127.0.0.1:{never_listening.getsockname()[1]}"
        settings |= {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-m", "gpt2kit", "info", "someone/tiny"]
        error = subprocess.run(command, env=settings, capture_output=True, text=True).stderr
    assert "the proxy does not let a request through" in error and "secret" not in error


def test_no_network_is_one_line_without_waiting(point_at, monkeypatch, cli):
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("it waited to retry"))
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        point_at(never_listening.getsockname()[1])
        status, _, error = cli("generate", "Hello")
    assert (status, error.count("\n")) == (1, 1)
    assert "not cached and the Hugging Face Hub cannot be reached" in error


@pytest.mark.parametrize("name", ["335M", "1.5B", "gpt-2", ""])
def test_a_mistyped_size_lists_the_sizes_before_any_request(hub, name):
    with pytest.raises(ValueError, match="124M, 355M, 774M, 1558M"):
        open_checkpoint(name)
    assert hub.requests == []


@pytest.mark.parametrize(
    "name",
    ["saved/missing", "out/ckpt.pt", "model.pth", "./a/b", "a\0b", "x" * 5000 + ".pt"],
    ids=lambda name: ascii(name[:20]),
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gpt2kit.Error, match="no file or folder"):
        open_checkpoint(name)
    assert hub.requests == []


def test_a_folder_takes_a_sizes_name_only_if_it_holds_a_model(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2" / "124M").mkdir(parents=True)
    assert {str(resolve(name)) for name in ("gpt2", "124m", "GPT2-Small")} == {"openai-community/gpt2"}
    saved.rename("gpt2-medium")
    assert resolve("gpt2-medium") == tmp_path / "gpt2-medium"


def test_info_fetches_no_weights(hub, cli, oracle):
    record = json.loads(cli("info", "someone/tiny", "--json")[1])
    assert (record["n_parameters"], record["has_weights"]) == (oracle.num_parameters(), False)
    assert "1,557,611,200" in cli("info", "1558M")[1]
    assert downloads(hub) == ["config.json"]
    assert "not on this computer" not in cli("info", hub.folder)[1]


def test_info_explains_the_books_163_million(hub, cli, oracle):
    output = cli("info", "124M")[1]
    assert "163,037,184" in output and "163,009,536" in output
    parts = json.loads(cli("info", hub.folder, "--json")[1])["parameters_by_part"]
    assert sum(parts.values()) == oracle.num_parameters()
    for part, marker in {"attention": ".attn.", "feed_forward": ".mlp.", "layer_norm": ".ln_"}.items():
        assert parts[part] == sum(p.numel() for name, p in oracle.named_parameters() if marker in name)


def test_tokenize_fetches_no_weights(hub, cli):
    record = json.loads(cli("tokenize", "Fine. 🦉", "-m", "someone/tiny", "--json")[1])
    assert record["ids"] == [34389, 13, 12520, 99, 231]
    assert record["tokens"][:3] == ["Fine", ".", " \\xf0\\x9f"]
    assert b"".join(map(bytes, record["bytes"])).decode() == "Fine. 🦉"
    assert downloads(hub) == ["config.json", "tokenizer.json"]
    rows = cli("tokenize", " a\n\x1b", "--tokenizer", hub.folder)[1].splitlines()
    assert [row.split() for row in rows[1:-1]] == [
        ["257", "␣a", "20", "61"],
        ["198", "\\n", "0a"],
        ["215", "\\x1b", "1b"],
    ]
    assert "give a text or --file" in cli("tokenize")[2]
    assert "the text is empty" in cli("tokenize", "")[2]


@pytest.mark.weights
def test_opening_a_cached_model_imports_nothing_heavy_and_starts_no_thread():
    open_checkpoint("124M")
    code = """
import sys, psutil
from gpt2kit.checkpoints import open_checkpoint
threads = psutil.Process().num_threads()
checkpoint = open_checkpoint("124M")
checkpoint.tokenizer.encode("Hello"), checkpoint.tensors["pos_emb.weight"]
print({"torch", "rich", "huggingface_hub.file_download", "tqdm"} & set(sys.modules))
print(psutil.Process().num_threads() - threads)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["set()", "0"]
