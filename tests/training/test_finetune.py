import csv
import inspect
import io
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import oracle_logits
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer, GPT2ForSequenceClassification, GPT2LMHeadModel

import gpt2kit
from gpt2kit.cli.finetune import finetune as command
from gpt2kit.training import FinetuneOptions

TEXTS = ["3 big pear", "a drill", "100 big big big mocha"]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def sorter(base, files, tmp_path_factory):
    out = tmp_path_factory.mktemp("sorter")
    options = {"max_steps": 60, "learning_rate": 5e-3, "precision": "float32", "device": "cpu", "threads": 1}
    return out, gpt2kit.finetune("classify", files["classify"], out, base, **options)


@pytest.mark.parametrize(
    ("options", "changed", "unchanged"),
    [
        ({}, ["wte", "wpe", "h.0.ln_1", "h.1.mlp.c_fc"], []),
        ({"blocks": 1}, ["h.1.mlp.c_fc", "ln_f"], ["wte", "wpe", "h.0.mlp.c_fc"]),
        ({"lora_rank": 2}, ["h.0.attn.c_attn", "h.1.mlp.c_proj"], ["wte", "h.0.ln_1"]),
    ],
)
def test_transformers_finds_the_reported_loss_in_the_saved_model(
    train, base, tmp_path, options, changed, unchanged
):
    (tmp_path / "eval.txt").write_text(text := "77 big plum is a fruit.\n78 saw is a tool.\n")
    result = train(
        "text",
        eval_data=tmp_path / "eval.txt",
        max_steps=20,
        learning_rate=3e-3,
        sequence_length=64,
        **options,
    )
    oracle = GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    ids = torch.tensor([AutoTokenizer.from_pretrained(tmp_path / "out").encode(text + "<|endoftext|>")])
    assert oracle(ids, labels=ids).loss.item() == pytest.approx(result.eval_loss, abs=1e-4)
    assert result.eval_loss < result.initial_loss - 0.5
    ours = gpt2kit.GPTModel.from_pretrained(tmp_path / "out")(ids)[0].detach()
    np.testing.assert_allclose(ours, oracle_logits(oracle, ids[0]), atol=1e-4)

    before, after = load_file(base / "model.safetensors"), load_file(tmp_path / "out" / "model.safetensors")
    assert before.keys() == after.keys()
    for name in changed + unchanged:
        change = after[f"transformer.{name}.weight"] - before[f"transformer.{name}.weight"]
        assert change.any() == (name in changed), name
    if "lora_rank" in options:
        name = "transformer.h.1.mlp.c_proj.weight"
        assert np.linalg.matrix_rank(after[name] - before[name], tol=1e-5) == 2


def test_command_writes_a_model_metrics_and_a_plot(cli, base, files, tmp_path, real_plots):
    options = ["-m", base, "--max-steps", 20, "--learning-rate", 0.01, "--epochs", 0.01, "--json"]
    status, output, news = cli("finetune", "text", files["text"], "--out", tmp_path / "out", *options)
    assert (status, json.loads(output)["steps"]) == (0, 20) and "Step 20: held-out loss" in news
    records = metrics(tmp_path / "out")
    assert [record["step"] for record in records] == list(range(21))
    rates = [record["learning_rate"] for record in records[1:]]
    assert (
        rates[:2] == [0.005, 0.01] and rates[1:] == sorted(rates[1:], reverse=True) and 0 < rates[-1] < 0.001
    )
    sampled = [record for record in records if "sample" in record]
    assert [record["step"] for record in sampled] == [0, 10, 20] and f"  | {sampled[0]['prompt'][:2]}" in news
    assert (tmp_path / "out" / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["gpt2kit"]["format_version"] == 1
    assert not list((tmp_path / "out" / "run").glob("*.safetensors"))


def test_an_instruction_model_answers_and_stops(train, cli, tmp_path):
    train("instruct", max_steps=40, learning_rate=0.01, batch_size=4)
    lm = gpt2kit.load(tmp_path / "out", engine="torch")
    for done in (lm.generate("5 pear", 20), lm.generate("6 saw", 20, input="x")):
        assert (done.text, done.finish_reason) == ("Yes.", "stop")


def test_the_best_model_is_kept_and_only_max_steps_overrides_early_stopping(train, tmp_path):
    (tmp_path / "eval.txt").write_text(text := "ZQXJ KWVY ZZQQ XJKW")  # training makes this less likely
    options = {"eval_data": tmp_path / "eval.txt", "learning_rate": 0.01, "batch_size": 16, "eval_every": 2}
    result = train("text", epochs=30, **options)
    losses = {r["step"]: r["eval_loss"] for r in metrics(tmp_path / "out")[1:] if "eval_loss" in r}
    assert result.stopped_early and result.best_step == min(losses, key=losses.get) < result.steps
    lm = gpt2kit.load(tmp_path / "out", engine="torch")
    assert np.log(lm.score(text + "<|endoftext|>").perplexity) == pytest.approx(result.eval_loss, abs=1e-3)
    longer = train("text", "longer", max_steps=result.steps + 9, keep="last", **options)
    assert longer.steps == longer.best_step == result.steps + 9


def test_the_seed_fixes_the_result_and_the_callers_state_is_untouched(train, base, tmp_path):
    live = gpt2kit.GPTModel.from_pretrained(base)
    before = torch.get_rng_state(), live.tok_emb.weight.clone()
    runs = {"a": {}, "b": {"model": live}, "c": {"seed": 1}, "d": {"dropout": 0}}
    for name, options in runs.items():
        train("text", name, **{"max_steps": 3, "dropout": 0.1} | options)
    a, b, c, d = ((tmp_path / name / "model.safetensors").read_bytes() for name in runs)
    assert a == b and len({a, c, d}) == 3
    torch.testing.assert_close((torch.get_rng_state(), live.tok_emb.weight), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"batch_size": 1.5}, "batch_size must be"),
        ({"lr": 1e-4}, "did you mean learning_rate"),
        ({"sequence_length": 97}, "at most 96"),
        ({"blocks": 3}, "--blocks is 3"),
        ({"blocks": 1, "lora_rank": 4}, "leave one out"),
        ({"n_layers": 1}, "add --from-scratch"),
        ({"from_scratch": True, "train": "lora"}, "random weights"),
        ({"label_column": "a"}, "not an option of text"),
        ({"resume": True, "overwrite": True}, "give one"),
        ({"data": 7}, "data must be a path, or a list"),
        ({"from_scratch": True, "vocab_size": 300}, "add --tokenizer bpe"),
        ({"snapshots": [-1]}, "numbers of steps"),
        ({"snapshots": [0, 9], "max_steps": 5}, "has only 5 steps"),
        ({"tokenizer": "char"}, "add --from-scratch"),
        ({"tokenizer": "char", "from_scratch": True, "vocab_size": 300}, "leave --vocab-size out"),
        ({"tokenizer": "bpe", "from_scratch": True, "vocab_size": 256}, "at least 257"),
        ({"sample_prompt": "x" * 97, "sample_tokens": 5}, "--sample-prompt has 97 tokens"),
    ],
)
def test_bad_options_are_named_and_nothing_is_written(train, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train("text", **options)
    assert not (tmp_path / "out").exists()


def test_classifier_learns_and_equals_transformers_on_a_padded_batch(sorter):
    out, result = sorter
    assert result.accuracy == 1 and result.confusion == [[3, 0, 0], [0, 3, 0], [0, 0, 3]]
    oracle = GPT2ForSequenceClassification.from_pretrained(out)
    logits = oracle(**AutoTokenizer.from_pretrained(out)(TEXTS, padding=True, return_tensors="pt")).logits
    classifier = gpt2kit.load_classifier(out)
    predictions = classifier.predict(TEXTS)
    assert [found.label for found in predictions] == ["fruit", "tool", "=Café"]
    assert list(predictions[0].probabilities) == list(oracle.config.id2label.values())
    ours = [list(found.probabilities.values()) for found in predictions]
    np.testing.assert_allclose(np.log(ours), logits.log_softmax(1).detach(), atol=1e-4)
    assert classifier.predict(f" {TEXTS[1]}\n") == predictions[1]
    assert classifier.predict("saw " * 100_000).truncated and not predictions[0].truncated
    with pytest.raises(ValueError, match="text 2 is empty"):
        classifier.predict(["saw", " "])


def test_precision_and_recall(train, monkeypatch):
    predicted = torch.tensor([0, 0, 1, 1, 1])
    monkeypatch.setattr("gpt2kit.training.Trainer.label_logits", lambda *arguments: torch.eye(3)[predicted])
    labels = ["=Café", "=Café", "=Café", "fruit", "tool"]
    held_out = [{"text": f"text {n}", "label": label} for n, label in enumerate(labels)]
    result = train("classify", eval_data=held_out, max_steps=1)
    assert result.accuracy == 0.6 and result.confusion == [[2, 1, 0], [0, 1, 0], [0, 1, 0]]
    scores = [(score.precision, score.recall) for score in result.labels.values()]
    assert scores == [(1, 2 / 3), (1 / 3, 1), (None, 0)]


def test_a_finished_run_reports_again(cli, sorter, files):
    status, output, _ = cli("finetune", "classify", files["classify"], "--out", sorter[0], "--resume")
    lines = [line.split() for line in output.splitlines()]
    assert status == 0 and ["tool", "100.0%", "100.0%", "3"] in lines and ["fruit", "0", "3", "0"] in lines


def test_classify_command_labels_every_row_and_writes_no_formula(cli, sorter, tmp_path):
    (tmp_path / "new.csv").write_text("id;Text\n1;=2+big mocha\n2;\n3;7 drill\n")
    status, output, news = cli("classify", "--file", tmp_path / "new.csv", "-m", sorter[0])
    header, *rows = csv.reader(io.StringIO(output))
    assert status == 0 and header == ["id", "Text", "predicted", "p(=Café)", "p(fruit)", "p(tool)"]
    assert [row[:3] for row in rows] == [
        ["1", "'=2+big mocha", "'=Café"],
        ["2", "", ""],
        ["3", "7 drill", "tool"],
    ]
    assert "left 1 row without text unlabelled (line 3)" in news
    (tmp_path / "new.txt").write_text("1, big pear\n\n7 drill\n")
    _, output, _ = cli("classify", "--file", tmp_path / "new.txt", "-m", sorter[0], "--json")
    assert [json.loads(line)["label"] for line in output.splitlines()] == ["fruit", "tool"]


def test_classifying_does_not_import_torch(sorter):
    program = "import sys; from gpt2kit.cli import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    command = [sys.executable, "-c", program, "classify", "7 drill", "-m", sorter[0], "--device", "cpu"]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.split()
    assert (lines[0], lines[-1]) == (b"tool", b"False")


def test_a_classifier_and_a_language_model_are_not_mixed_up(train, sorter, base):
    with pytest.raises(gpt2kit.Error, match="not a classifier"):
        gpt2kit.load_classifier(base)
    with pytest.raises(gpt2kit.Error, match="is a classifier"):
        train("text", model=sorter[0])
    assert train("classify", model=sorter[0], max_steps=1).initial_loss == pytest.approx(
        sorter[1].eval_loss, abs=1e-5
    )


def test_a_later_classifier_is_kept_unless_it_is_clearly_less_accurate(train, monkeypatch):
    """Of 9 held-out texts, 6 right has a standard error of 1.4 texts."""
    right = iter([0, 6, 5, 4])

    def label_logits(trainer, examples):
        true = torch.tensor([int(example.targets[0]) for example in examples])
        return torch.eye(3)[(true + (torch.arange(9) >= next(right))) % 3]

    monkeypatch.setattr("gpt2kit.training.Trainer.label_logits", label_logits)
    result = train("classify", max_steps=3, eval_every=1)
    assert (result.best_step, result.accuracy) == (2, 5 / 9)


def test_the_command_and_the_function_take_the_same_options():
    keywords = set(inspect.signature(gpt2kit.finetune).parameters) - {
        "progress",
        "log",
        "revision",
        "subfolder",
    }
    assert set(inspect.signature(command).parameters) == {*keywords, "json"}
    assert all(f"{name}: " in gpt2kit.finetune.__doc__ for name in FinetuneOptions.__annotations__)


def test_samples_are_the_models_own_and_leave_training_unchanged(train, tmp_path):
    options = {"max_steps": 4, "eval_every": 2, "eval_fraction": 0, "dropout": 0.1}
    news = []
    train("text", sample_prompt="7 big\x1b", sample_tokens=9, log=news.append, **options)
    train("text", "quiet", **options)
    saved = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "quiet")]
    assert saved[0] == saved[1]
    sampled = [record for record in metrics(tmp_path / "out") if "sample" in record]
    assert [(record["step"], record["prompt"]) for record in sampled] == [(n, "7 big\x1b") for n in (0, 2, 4)]
    lm = gpt2kit.load(tmp_path / "out", engine="torch")
    assert sampled[-1]["sample"] == lm.generate("7 big\x1b", 9, temperature=0.8, seed=0).text
    assert news[-1].startswith("  | 7 big\\x1b") and "\x1b" not in "".join(news)


@pytest.mark.parametrize(
    ("options", "size"), [({"tokenizer": "char"}, 23), ({"tokenizer": "bpe", "vocab_size": 270}, 270)]
)
def test_a_new_tokenizer_is_trained_saved_and_the_same_on_resuming(train, tmp_path, options, size):
    texts = [f"Чайник {n} стоит.\n" for n in range(40)]
    options = options | {"from_scratch": True, "n_layers": 1, "emb_dim": 16, "max_steps": 3}
    with pytest.raises(KeyboardInterrupt):
        train("text", data=texts, progress=lambda step, *_: step == 1 and signal.raise_signal(2), **options)
    assert train("text", data=texts, resume=True).steps == 3
    lm = gpt2kit.load(tmp_path / "out", engine="torch")
    oracle = AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = lm.tokenizer.encode(texts[17] + "<|endoftext|>")
    assert ids == oracle.encode(texts[17] + "<|endoftext|>") and ids[-1] == oracle.eos_token_id == size - 1
    assert (
        lm.config.vocab_size == size and lm.tokenizer.decode(ids[:-1]) == oracle.decode(ids[:-1]) == texts[17]
    )


def test_ids_of_another_vocabulary_train_a_model_that_has_no_tokenizer(train, tmp_path):
    ids = np.random.default_rng(0).integers(65, size=400)
    options = {"from_scratch": True, "n_layers": 1, "emb_dim": 16, "max_steps": 2, "sample_tokens": 5}
    result = train("text", data=ids.tolist(), vocab_size=65, **options)
    assert result.initial_loss == pytest.approx(np.log(65), abs=1)
    assert not gpt2kit.load(tmp_path / "out", engine="torch").checkpoint.has_tokenizer


@pytest.mark.parametrize(
    "own", [None, "{% for m in messages %}{{ m['content'] }}{{ eos_token }}{% endfor %}"]
)
def test_a_model_learns_to_chat_and_transformers_gives_the_same_loss(train, base, tmp_path, own):
    def chat(n):
        said = [f"{n} pear", "Yes", "Ripe?", "Yes"]
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(said)]

    start = shutil.copytree(base, tmp_path / "start")
    if own:  # DialoGPT's
        (start / "tokenizer_config.json").write_text(json.dumps({"chat_template": own}), "utf-8")
    options = {"max_steps": 40, "learning_rate": 0.01, "batch_size": 4, "eval_every": 40, "model": start}
    options |= {"eval_data": [{"messages": chat(55)}], "sample_prompt": "66 pear", "sample_tokens": 9}
    result = train("instruct", data=[{"messages": chat(n)} for n in range(10, 50)], **options)
    assert metrics(tmp_path / "out")[-1]["sample"] == "Yes"
    assert gpt2kit.load(tmp_path / "out", engine="torch").chat(chat(77)[:3]).text == "Yes"

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert own in (None, tokenizer.chat_template)
    ids, *ends = (tokenizer.apply_chat_template(chat(55)[:n], return_dict=False) for n in (4, 1, 2, 3))
    first_question, first_answer, second_question = map(len, ends)
    labels = torch.tensor([ids])
    labels[0, :first_question] = labels[0, first_answer:second_question] = -100
    loss = GPT2LMHeadModel.from_pretrained(tmp_path / "out")(torch.tensor([ids]), labels=labels).loss
    assert loss.item() == pytest.approx(result.eval_loss, abs=1e-4)


@pytest.fixture
def with_start_token(base, tmp_path):
    """The tiny model, whose tokenizer puts `~` before every text, and whose text may also end with `#`."""
    folder = shutil.copytree(base, tmp_path / "start")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single="~ $A", special_tokens=[("~", 93)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text('{"bos_token_id": 93, "eos_token_id": [256, 2]}', "utf-8")
    return folder


def test_start_and_end_tokens_are_trained_on_and_saved(train, with_start_token, tmp_path):
    text = "77 big plum is a fruit."
    result = train("text", model=with_start_token, eval_data=[text], max_steps=2, sequence_length=64)
    ids = torch.tensor([AutoTokenizer.from_pretrained(tmp_path / "out").encode(text + "<|endoftext|>")])
    oracle = GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    assert ids[0, 0] == 93 and oracle.generation_config.eos_token_id == [256, 2]
    assert oracle(ids, labels=ids).loss.item() == pytest.approx(result.eval_loss, abs=1e-4)


def test_a_classifier_is_trained_as_it_will_be_read(train, with_start_token, tmp_path):
    held_out = [{"text": "a drill", "label": "tool"}]
    train("classify", "first", model=with_start_token, max_steps=1)
    config = tmp_path / "first" / "config.json"
    config.write_text(config.read_text("utf-8").replace("single_label", "multi_label"), "utf-8")
    result = train("classify", model=tmp_path / "first", eval_data=held_out, max_steps=3)
    assert "was trained for multi_label_classification" in result.notes[0]
    classifier = gpt2kit.load_classifier(tmp_path / "out", engine="torch")
    assert classifier.encode("a drill")[0] == 93 and classifier.problem_type == "single_label_classification"
    chance = classifier.predict("a drill").probabilities["tool"]
    assert -np.log(chance) == pytest.approx(result.eval_loss, abs=1e-4)
