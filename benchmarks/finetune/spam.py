"""SMS spam, balanced and split as in chapter 6 of Build a Large Language Model (From Scratch)."""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import mean

import numpy as np

import gpt2kit
from benchmarks.finetune.command import run_finetune

Rows = list[list[str]]  # label, text
BOOK_STEPS, BOOK_BATCH, BOOK_LENGTH = 650, 8, 120


def balanced_split(data: Path) -> tuple[Rows, Rows, Rows]:
    """Every spam message and as many others, shuffled with the book's seed and cut 70/10/20."""

    def shuffled(rows: Rows) -> Rows:
        return [rows[index] for index in np.random.RandomState(123).permutation(len(rows))]

    lines = (data / "SMSSpamCollection.tsv").read_text("utf-8").rstrip("\n").split("\n")
    ham, spam = ([line.split("\t") for line in lines if line.startswith(label)] for label in ("ham", "spam"))
    rows = shuffled(shuffled(ham)[: len(spam)] + spam)
    train_end = int(0.7 * len(rows))
    validation_end = train_end + int(0.1 * len(rows))
    return rows[:train_end], rows[train_end:validation_end], rows[validation_end:]


def compare(data: Path, work: Path, seeds: list[int], book_steps: int) -> Iterator[dict]:
    train, validation, test = balanced_split(data)
    for name, rows in (("train.tsv", train), ("validation.tsv", validation)):
        (work / name).write_text("".join("\t".join(row) + "\n" for row in rows), "utf-8")
    # The collection repeats messages, so the book's split has some on both sides.
    seen = {" ".join(text.casefold().split()) for _, text in train + validation}
    is_new = np.array([" ".join(text.casefold().split()) not in seen for _, text in test])
    runs = []
    for seed in seeds:
        out = work / f"spam-{seed}"
        run = run_finetune(
            "classify",
            work / "train.tsv",
            "--eval-data",
            work / "validation.tsv",
            "--out",
            out,
            "--seed",
            seed,
        )
        predictions = gpt2kit.load_classifier(out, device="cpu").predict([text for _, text in test])
        right = np.array([found.label == label for found, (label, _) in zip(predictions, test, strict=True)])
        runs.append(
            {
                "seed": seed,
                "seconds": run["command_seconds"],
                "peak_gb": run["peak_gb"],
                "test_accuracy": right.mean(),
                "unseen_texts": int(is_new.sum()),
                "accuracy_on_unseen_texts": right[is_new].mean(),
            }
        )
        yield runs[-1]
    if book_steps:
        book = book_recipe(train, test, min(book_steps, BOOK_STEPS))
        yield book
        if runs:
            yield {
                "mean_test_accuracy": mean(run["test_accuracy"] for run in runs),
                "times_faster": book["seconds_for_650_steps"] / mean(run["seconds"] for run in runs),
            }


def book_recipe(train: Rows, test: Rows, steps: int) -> dict:
    """The book's own model class. Only its steps are timed: not its start or its evaluations."""
    import torch
    from llms_from_scratch.ch04 import GPTModel
    from torch.utils.data import DataLoader, TensorDataset

    from gpt2kit.checkpoints.tokenizer_files import gpt2_tokenizer

    tokenizer = gpt2_tokenizer()

    def loader(rows: Rows, is_training: bool) -> DataLoader:
        padded = [
            (tokenizer.encode(text) + [tokenizer.eos_id] * BOOK_LENGTH)[:BOOK_LENGTH] for _, text in rows
        ]
        tensors = torch.tensor(padded), torch.tensor([int(label == "spam") for label, _ in rows])
        return DataLoader(TensorDataset(*tensors), BOOK_BATCH, shuffle=is_training, drop_last=is_training)

    torch.manual_seed(123)
    pretrained = gpt2kit.GPTModel.from_pretrained("124M")
    model = GPTModel(vars(pretrained.config) | {"drop_rate": 0.0})
    model.load_state_dict(model.state_dict() | pretrained.state_dict())
    model.requires_grad_(False)
    model.out_head = torch.nn.Linear(pretrained.config.emb_dim, 2)
    model.trf_blocks[-1].requires_grad_(True)
    model.final_norm.requires_grad_(True)
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0.1)
    epoch, seconds = loader(train, True), []
    for inputs, labels in islice((batch for _ in range(5) for batch in epoch), steps):
        started = time.perf_counter()
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs)[:, -1], labels).backward()
        optimiser.step()
        seconds.append(time.perf_counter() - started)
    result = {"book_steps_timed": steps, "seconds_for_650_steps": round(BOOK_STEPS * np.median(seconds), 1)}
    if steps == BOOK_STEPS:
        with torch.no_grad():
            right = [model(inputs)[:, -1].argmax(1) == labels for inputs, labels in loader(test, False)]
        result["book_test_accuracy"] = torch.cat(right).float().mean().item()
    return result
