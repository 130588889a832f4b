"""Runs that gpt2kit 0.1 stopped go on to the result that it reached. Never regenerate their files."""

import codecs
import json
import shutil
from pathlib import Path

import pytest

import gpt2kit

STORED = Path(__file__).with_name("format_1")
TEXTS = [f"{'é' * (n % 3 + 1)} is {n}" for n in range(8)]
ROWS = [(text, "no" if n % 2 else "so") for n, text in enumerate(TEXTS)]


def lines(pattern, rows=ROWS):
    return "".join(pattern.format(*row) + "\n" for row in rows)


CLEAN = "text,label\n" + lines("{},{}")
# Version 0.1 read all of these as the same rows.
TABLES = {
    "clean": CLEAN.encode(),
    "windows-1252": CLEAN.replace("\n", "\r\n").encode("windows-1252"),
    "utf-32": CLEAN.encode("utf-32"),
    "spilled": CLEAN.replace("label", "label,,").replace("is 3,no", "is 3,no,cut,off").encode(),
    "doubtful header": ("a note,its kind\n" + lines("{},{}")).encode(),
    "title without a gap": ("Notes\n" + lines("{};{}")).encode(),
    "space before a quote": ("label,text\n" + lines('{1}, "{0}"')).encode(),
    "respaced header again": CLEAN.replace("is 3,no", "is 3,no\n text , label").encode(),
    "two separators fit": ("a,b;c\n" + lines("{};{}")).encode(),
    "indented json": lines('{{\n"text": "{}",\n"label": "{}"\n}},').encode(),
}
LINE = "is é\n\n"
FILES = {
    "text": {
        "data/a.txt": lines("{} {}").encode("windows-1252"),
        "data/b.txt": lines("{1} {0}").encode(),
        "data/c.txt": codecs.BOM_UTF16_LE + lines("{0} {0}").encode("utf-16-le"),
        "data/d.txt": b"in no encoding: \x81",
        "data/e.txt": ("is" + LINE * (2**20 // len(LINE) + 9)).encode(),  # read in two pieces
    },
    "instruct": {"data": ("Messages\n\nquestion,answer\n" + lines("{},{}")).encode()},
}


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """The stored runs' tokenizer puts a space before a text, and has a start token."""
    monkeypatch.chdir(shutil.copytree(STORED / "runs", tmp_path / "copy"))

    def run(task, files, **options):
        write(files)
        result = gpt2kit.finetune(task, "data", task, "base", resume=True, sample_tokens=0, **options)
        expected = json.loads(Path("eval_losses.json").read_text())[task]
        assert (result.steps, result.eval_loss) == (4, pytest.approx(expected, abs=1e-4))

    return run


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_read_as_it_was(resume, name):
    resume("classify", {"data": TABLES[name]})


@pytest.mark.parametrize("task", FILES)
def test_texts_are_decoded_and_tokenized_as_they_were(resume, task):
    resume(task, FILES[task])


def test_an_adapter_beside_the_starting_model_is_still_not_applied(resume):
    resume("classify", {"data": TABLES["clean"], "base/adapter_config.json": b'{"peft_type": "LORA"}'})


def test_a_run_that_this_version_has_saved_again_still_reads_as_it_began(resume):
    def stop(step, total, note):
        if step == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resume("classify", {"data": TABLES["windows-1252"]}, save_every=0, progress=stop)
    saved = json.loads(Path("classify/run/run.json").read_text())
    assert (saved["format_version"], saved["step"]) == (2, 3)
    resume("classify", {})


@pytest.mark.parametrize("content", [CLEAN.replace("is 3", "is 4").encode(), b"", b"\x81"])
def test_other_data_is_refused(resume, content):
    with pytest.raises(gpt2kit.Error, match="restore it"):
        resume("classify", {"data": content})
