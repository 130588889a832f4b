import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer, processors

import gpt2kit
from gpt2kit.checkpoints import open_tokenizer
from gpt2kit.kernels.isa import HAS_INT16_DOT
from gpt2kit.training import Trainer

VERSION_1 = Path(__file__).with_name("format_1")
int16 = pytest.mark.skipif(not HAS_INT16_DOT, reason="needs 16-bit dot products")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs Unix signals and limits")


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def history(folder):
    return [json.loads(line) | {"seconds": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()]


def saved_step(folder):
    return json.loads((folder / "run" / "run.json").read_text())["step"]


def signal_at(step, number=signal.SIGINT):
    return lambda done, total, note: done == step and signal.raise_signal(number)


def command(task, data, out, base, *options):
    arguments = [
        "finetune",
        task,
        data,
        "--out",
        out,
        "-m",
        base,
        "--device",
        "cpu",
        "--threads",
        1,
        *options,
    ]
    return ["-m", "gpt2kit", *map(str, [*arguments, "--precision", "float32", "--sample-tokens", 0])]


@pytest.mark.parametrize(
    ("task", "options", "number", "ending"),
    [
        ("text", {"precision": "auto", "sample_tokens": 4}, signal.SIGINT, KeyboardInterrupt),
        pytest.param(
            "text", {"precision": "int16", "dropout": 0}, signal.SIGINT, KeyboardInterrupt, marks=int16
        ),
        ("text", {"from_scratch": True, "batch_size": 5}, signal.SIGINT, KeyboardInterrupt),
        ("classify", {"blocks": 1}, signal.SIGTERM, SystemExit),
        ("instruct", {"train": "lora", "micro_batch_size": 5}, signal.SIGINT, KeyboardInterrupt),
    ],
)
def test_a_signal_saves_and_resume_ends_with_the_same_weights(
    train, files, tmp_path, task, options, number, ending
):
    options = {"max_steps": 11, "dropout": 0.1, "eval_every": 4, "learning_rate": 1e-3} | options
    unbroken, handler = train(task, "unbroken", **options), signal.getsignal(number)
    with pytest.raises(ending):
        train(task, progress=signal_at(3, number), **options)
    assert saved_step(tmp_path / "out") == 3 and signal.getsignal(number) is handler
    gpt2kit.GPTModel.from_pretrained(tmp_path / "out")
    steps = []
    resumed = gpt2kit.finetune(
        task, files[task], tmp_path / "out", resume=True, progress=lambda *a: steps.append(a[0])
    )
    assert steps == list(range(3, 12)) and resumed.eval_loss == unbroken.eval_loss
    assert weights(tmp_path / "out") == weights(tmp_path / "unbroken")
    assert history(tmp_path / "out") == history(tmp_path / "unbroken")


def test_resume_from_the_folder_as_it_was_around_every_change_to_it(train, tmp_path, monkeypatch):
    """A kill leaves what was on disk at that moment, so a copy is taken on each side of every rename."""
    moments, rename = [], Path.replace

    def copy():
        moments.append(
            shutil.copytree(tmp_path / "out", tmp_path / f"moment-{len(moments)}", ignore=lambda *_: ["lock"])
        )

    options = {"max_steps": 3, "eval_every": 1, "save_every": 0, "dropout": 0.1, "snapshots": [2]}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda old, new: (copy(), rename(old, new), copy()))
        train("text", **options)
    assert len(moments) > 25
    for moment in moments:
        assert len(list(moment.glob("run/step-*"))) <= 2
        if (moment / "model.safetensors").exists():
            gpt2kit.GPTModel.from_pretrained(moment)
            with (moment / "metrics.jsonl").open("a") as file:
                file.write('{"step": 9, "lo')
        train("text", moment.name, resume=True, **options)
        assert weights(moment) == weights(tmp_path / "out") and history(moment) == history(tmp_path / "out")
        assert weights(moment / "snapshots/step-2") == weights(tmp_path / "out/snapshots/step-2")
        assert {path.name for path in (moment / "run").iterdir()} <= {"run.json", "lock"}


def test_a_real_kill_and_a_second_run_in_the_same_folder(train, base, files, tmp_path):
    import psutil

    def is_past_step_two():  # not from run.json, which Windows will not open while it is being replaced
        return any(int(state.stem.removeprefix("step-")) > 2 for state in out.glob("run/step-*"))

    out = tmp_path / "out"
    arguments = command("text", files["text"], out, base, "--max-steps", 40, "--save-every", 0)
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not is_past_step_two():
                time.sleep(0.01)
            psutil.Process(process.pid).suspend()
            with pytest.raises(gpt2kit.Error, match="another run is using"):
                train("text", overwrite=True)
        finally:
            process.kill()
    assert 1 < saved_step(out) < 40
    train("text", resume=True, save_every=300)
    train("text", "unbroken", max_steps=40)
    assert weights(out) == weights(tmp_path / "unbroken")


def test_resume_refuses_whatever_has_changed(train, base, files, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train("text", max_steps=5, progress=signal_at(2))
    (tmp_path / "changed.txt").write_bytes(files["text"].read_bytes().replace(b"29 ", b"92 ", 1))
    other = gpt2kit.GPTModel.from_pretrained(base)
    other.final_norm.shift.data[0] += 1
    for change, message in [
        ({"data": tmp_path / "changed.txt"}, "has changed since"),
        ({"max_steps": 6}, "has max_steps 5, not 6"),
        ({"model": other}, "did not begin from"),
        ({"resume": False}, "pass --resume"),
    ]:
        with pytest.raises(gpt2kit.Error, match=message):
            train("text", **{"resume": True} | change)
    state, record = tmp_path / "out/run/step-2.safetensors", tmp_path / "out/run/run.json"
    state.write_bytes(state.read_bytes()[:-9])
    with pytest.raises(gpt2kit.Error, match=r"step-2\.safetensors is missing or damaged"):
        train("text", resume=True)
    record.write_text(record.read_text().replace('"format_version": 3', '"format_version": 4'))
    with pytest.raises(gpt2kit.Error, match="newer gpt2kit"):
        train("text", resume=True)


@pytest.mark.parametrize("task", ["text", "classify", "instruct"])
def test_a_stored_run_needs_neither_its_data_nor_a_reader(train, files, tmp_path, monkeypatch, task):
    data = shutil.copy(files[task], tmp_path)
    unbroken = train(task, "unbroken", data, max_steps=4)
    with pytest.raises(KeyboardInterrupt):
        train(task, data=data, max_steps=4, progress=signal_at(2))
    monkeypatch.delattr("gpt2kit.training.tasks.prepare")
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    train(task, "copy", data, resume=True)
    Path(data).unlink()
    assert train(task, data=data, resume=True).n_train == unbroken.n_train
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        assert len({(tmp_path / out / name).read_bytes() for out in ("unbroken", "out", "copy")}) == 1


def test_a_token_file_is_not_copied_into_the_run_and_must_not_change(train, tmp_path):
    ids = np.random.default_rng(0).integers(257, size=20_000, dtype=np.uint16)
    ids.tofile(data := tmp_path / "train.bin")
    options = {"data": data, "max_steps": 3, "eval_data": ["a text to hold out"]}
    train("text", "unbroken", **options)
    with pytest.raises(KeyboardInterrupt):
        train("text", progress=signal_at(1), **options)
    [stored] = (tmp_path / "out/run").glob("examples-*")
    assert stored.stat().st_size < ids.nbytes / 10
    ids[::-1].tofile(data)
    with pytest.raises(gpt2kit.Error, match="has changed since"):
        train("text", resume=True, **options)
    ids.tofile(data)
    train("text", resume=True, **options)
    assert weights(tmp_path / "out") == weights(tmp_path / "unbroken")


def test_snapshots_are_models_that_fit_the_disk_and_go_only_with_their_run(
    cli, train, base, files, tmp_path, monkeypatch
):
    options = ["-m", base, "--max-steps", 4, "--snapshots", "0,2", "--snapshots", 4, "--sample-tokens", 0]
    assert cli("finetune", "text", files["text"], "--out", tmp_path / "out", *options)[0] == 0
    snapshots = tmp_path / "out" / "snapshots"
    first, middle, last = (load_file(snapshots / f"step-{step}/model.safetensors") for step in (0, 2, 4))
    name = "transformer.wte.weight"
    assert (first[name] == load_file(base / "model.safetensors")[name]).all()
    assert (first[name] != middle[name]).any() and (middle[name] != last[name]).any()
    assert weights(snapshots / "step-4") == weights(tmp_path / "out")

    (snapshots / "step-3").mkdir()
    with pytest.raises(gpt2kit.Error, match="step-3 is not part of a gpt2kit run"):
        train("text", max_steps=1, overwrite=True)
    (snapshots / "step-3").rename(snapshots / "mine")
    train("text", max_steps=1, snapshots=[1], overwrite=True)
    assert {path.name for path in snapshots.iterdir()} == {"mine", "step-1"}

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=20 * len(weights(base))))
    with pytest.raises(gpt2kit.Error, match="fewer --snapshots"):
        train("text", "full", max_steps=30, snapshots=range(30))
    assert not (tmp_path / "full").exists()


def test_a_model_is_replaced_only_when_asked_and_other_files_never(train, base, tmp_path):
    out = shutil.copytree(base, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    for options, message in [
        ({}, "already exists"),
        ({"resume": True}, "no run to resume"),
        ({"overwrite": True, "model": out}, "model to start from"),
    ]:
        with pytest.raises(gpt2kit.Error, match=message):
            train("classify", max_steps=1, **options)
    assert weights(out) == weights(base)
    train("classify", max_steps=1, overwrite=True)
    assert (
        "score.weight" in load_file(out / "model.safetensors") and (out / "notes.txt").read_text() == "mine"
    )


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "metrics.jsonl", "loss.png", "run/run.json"]
)
def test_overwrite_refuses_a_file_that_belongs_to_no_model_or_run(train, tmp_path, name):
    mine = tmp_path / "out" / name
    mine.parent.mkdir(parents=True)
    mine.write_text('{"mine": true}')
    with pytest.raises(gpt2kit.Error, match="move it"):
        train("text", max_steps=1, overwrite=True)
    assert mine.read_text() == '{"mine": true}'


def test_overwrite_replaces_a_run_and_leaves_files_that_only_look_like_a_models(train, tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("vocab.json", "model-epoch3.safetensors"):
        (tmp_path / "out" / name).write_text("mine")
    for task in ("instruct", "text"):
        train(task, max_steps=1, overwrite=True)
    assert [(tmp_path / "out" / name).read_text() for name in ("vocab.json", "model-epoch3.safetensors")] == [
        "mine"
    ] * 2
    assert gpt2kit.load(tmp_path / "out", engine="torch").checkpoint.chat_template is None


@posix_only
def test_a_full_disk_leaves_the_last_good_save(train, base, tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(step, total, note):
        if step == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(weights(base)) * 2, limits[1]))

    try:
        with pytest.raises(gpt2kit.Error, match=r"cannot write to .*--resume"):
            train("text", max_steps=5, save_every=0, progress=fill_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_step(tmp_path / "out") == 2 and not list((tmp_path / "out").rglob("*partial"))
    train("text", resume=True)
    train("text", "unbroken", max_steps=5)
    assert weights(tmp_path / "out") == weights(tmp_path / "unbroken")


@pytest.mark.parametrize("rate", [float("nan"), 50.0])
@pytest.mark.parametrize("held_out", [{"eval_every": 2}, {"eval_fraction": 0}])
def test_a_diverging_loss_leaves_the_last_good_save(train, tmp_path, monkeypatch, rate, held_out):
    step, good = Trainer.step, []

    def spoil(done, total, note):
        if done == 2:
            monkeypatch.setattr(Trainer, "step", lambda self, examples, _: step(self, examples, rate))
        elif done == 3:
            good.append(weights(tmp_path / "out"))

    with pytest.raises(gpt2kit.Error, match=r"diverged at step [34] .*--learning-rate"):
        train("text", max_steps=9, save_every=0, progress=spoil, **held_out)
    assert [weights(tmp_path / "out")] == good and saved_step(tmp_path / "out") == 2


def test_a_run_that_saved_nothing_can_simply_be_started_again(train):
    with pytest.raises(gpt2kit.Error, match="diverged"):
        train("text", max_steps=3, learning_rate=1e6)
    assert train("text", max_steps=3).steps == 3


def test_a_model_and_a_run_of_format_version_1_still_open(tmp_path, monkeypatch):
    """Never regenerate these files: they stand for what users have on their disks."""
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    lm = gpt2kit.load("stopped", engine="torch")
    np.testing.assert_allclose(lm.logits([1, 2, 3])[-1], expected["logits_after_1_2_3"], atol=1e-5)
    assert lm.checkpoint.template["prompt"] == "### Instruction:\n{instruction}\n\n### Response:\n"
    result = gpt2kit.finetune("instruct", "data.jsonl", "stopped", tokenizer="stopped", resume=True)
    assert (result.steps, result.eval_loss) == (8, pytest.approx(expected["final_eval_loss"], abs=1e-4))


def test_a_format_1_run_goes_on_without_the_start_token_that_it_never_had(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "copy"))
    Path("tokenizer").mkdir()
    tokenizer = Tokenizer.from_file("stopped/tokenizer.json")
    tokenizer.post_processor = processors.TemplateProcessing(single="e $A", special_tokens=[("e", 27)])
    tokenizer.save("tokenizer/tokenizer.json")
    assert open_tokenizer("tokenizer").prefix_ids == (27,)
    result = gpt2kit.finetune("instruct", "data.jsonl", "stopped", tokenizer="tokenizer", resume=True)
    expected = json.loads(Path("expected.json").read_text())["final_eval_loss"]
    assert result.eval_loss == pytest.approx(expected, abs=1e-4)


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)} if os.name == "posix" else {}
    return subprocess.run(
        [sys.executable, *launcher.split(), *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | loopback,
        timeout=120,
    )


WATCH_THE_GROUP = """
import os, signal, sys, weakref
import torch.distributed
import gpt2kit

data, out, base = sys.argv[1:]
groups, join = [], torch.distributed.init_process_group

def join_and_watch(*arguments):
    join(*arguments)
    groups.append(weakref.ref(torch.distributed.group.WORLD))

torch.distributed.init_process_group = join_and_watch
stop = lambda step, *_: step == 2 and os.kill(os.getpid(), signal.SIGINT)
try:
    gpt2kit.finetune("text", data, out, base, max_steps=4, sample_tokens=2, progress=stop)
except KeyboardInterrupt:  # whose traceback still holds the trainer
    threads = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
    print(groups[0]() is None and not any("gloo" in name for name in threads), end="")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="lists threads through /proc")
def test_the_process_group_and_its_threads_end_with_the_run(base, files, tmp_path):
    """A thread of the group that is still there when Python exits can abort the process."""
    (tmp_path / "watch.py").write_text(WATCH_THE_GROUP)
    done = torchrun(tmp_path / "watch.py", files["text"], tmp_path / "out", base)
    assert done.returncode == 0 and done.stdout == "TrueTrue", done.stderr


def test_two_processes_under_torchrun_give_the_result_of_one(train, base, files, tmp_path):
    """Batches of 3, in micro-batches of 1, so that the shares are uneven."""
    options = {"max_steps": 6, "batch_size": 3, "learning_rate": 1e-3, "micro_batch_size": 1, "eval_every": 2}
    options["optimizer"] = "muon"
    one = train("text", "one", **options)
    with pytest.raises(KeyboardInterrupt):  # so that the two also have to share a saved state
        train("text", "two", progress=signal_at(1), **options)
    done = torchrun(*command("text", files["text"], tmp_path / "two", base, "--resume", "--json"))
    assert "in 2 processes" in done.stderr and done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["eval_loss"] == pytest.approx(one.eval_loss, abs=1e-5)
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    for name in ours:
        # The keys' bias has no effect on the loss, so Adam moves it by rounding noise alone.
        kept = np.r_[:48, 96:144] if name.endswith("c_attn.bias") else slice(None)
        np.testing.assert_allclose(ours[name][kept], theirs[name][kept], atol=2e-5, err_msg=name)
