import json
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from unread import assert_nothing_is_unread, save_json_lines

import gpt2kit
from gpt2kit.training import tasks
from gpt2kit.training.examples import Windows, hold_out, shuffled_batches, steps_per_epoch
from gpt2kit.training.settings import new_settings

ROWS = [(f"Café number {n}, please", "Oui" if n % 2 else "Non") for n in range(12)]


@pytest.fixture
def prepare(base, tmp_path):
    """The dataset and the tokenizer, for a path, a list or a file's content."""

    def run(task, data, name="data.csv", eval_data=None, model=base, **options):
        if isinstance(data, str | bytes):
            (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
            data = tmp_path / name
        sources = tasks.Sources(tasks.checked_data(task, "data", data), eval_data, model, None)
        dataset, checkpoint = tasks.prepare(sources, new_settings(task, options), tmp_path / "out")
        return dataset, checkpoint.tokenizer

    return run


def table(separator=",", header=("text", "label"), rows=ROWS):
    return "".join(separator.join(f'"{cell}"' for cell in row) + "\n" for row in [header, *rows] if row)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(";", ("TEXT", "Label")).replace("\n", "\r\n").encode()),
        ("a.csv", table().encode("utf-8-sig")),
        ("a.txt", table("\t").encode("utf-16")),
        ("a.csv", "My export\n\n" + table().replace("\n", ",,\n,,,\n")),
        ("a.csv", table(header=("message", "kind"))),
        ("a.tsv", table("\t", (), [row[::-1] for row in ROWS])),
        (
            "a.json",
            json.dumps(
                [{"id": n, "Label": label, "text": f"{text}\n"} for n, (text, label) in enumerate(ROWS)]
            ),
        ),
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_dataset(prepare, name, content):
    dataset, _ = prepare("classify", content, name)
    assert dataset.labels == ("Non", "Oui")
    assert dataset.fingerprint() == prepare("classify", table())[0].fingerprint()


def test_columns_can_be_named(prepare):
    content = table(header=("id", "body", "kind"), rows=[(n, *row) for n, row in enumerate(ROWS)])
    with pytest.raises(gpt2kit.Error, match=r"'id', 'body', 'kind'.*--text-column and --label-column"):
        prepare("classify", content)
    dataset, _ = prepare("classify", content, text_column="Body", label_column="3")
    assert dataset.fingerprint() == prepare("classify", table())[0].fingerprint()


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        (
            "classify",
            table(rows=[(text, "Oui") for text, _ in ROWS]),
            "line 2: the label 'Oui' is on every row",
        ),
        ("classify", table(rows=[(text, "") for text, _ in ROWS]), "every row .* has an empty"),
        ("classify", table(rows=[*ROWS, ("more", "Si")]), "line 14: the label 'Si' has only this one"),
        ("classify", table(rows=[*ROWS, ("more", "OUI")]), "line 14: the label 'OUI' differs from 'Oui'"),
        ("classify", table(rows=ROWS[:4]), "line 5: the data ends after only 4 examples"),
        ("classify", table(rows=ROWS[:2] * 5), "too little distinct text"),
        (
            "instruct",
            '{"instruction": "a", "output": " "}\n{"instruction": "c"}',
            "line 1: this row and every other lack",
        ),
        ("instruct", '{"task": "a", "output": "b"}', "line 1: no 'instruction' field"),
        ("text", table(header=("a", "b")), "--text-column"),
    ],
)
def test_bad_data_is_refused_before_the_model_is_looked_for(prepare, tmp_path, task, content, message):
    with pytest.raises(gpt2kit.Error, match=message):
        prepare(task, content, model=tmp_path / "no-such-model")


def test_sms_collection_keeps_every_row_and_no_text_is_on_both_sides(data):
    settings = new_settings("classify", {})
    train, held_out = tasks.rows.read(data / "SMSSpamCollection.tsv", None, settings)
    assert Counter(row.answer for row in train.rows + held_out.rows) == {"ham": 4827, "spam": 747}
    assert not {row.text.lower() for row in train.rows} & {row.text.lower() for row in held_out.rows}
    assert 70 <= sum(row.answer == "spam" for row in held_out.rows) <= 80


@given(st.lists(st.integers(0, 30), max_size=60), st.floats(0, 40), st.integers(0, 5))
def test_equal_keys_stay_on_one_side(keys, wanted, seed):
    keys = np.array(keys)
    apart = hold_out(keys, wanted, seed)
    assert not set(keys[apart]) & set(keys[~apart])
    assert apart.sum() <= len(keys) // 2
    assert apart.any() == (len(set(keys)) > 1)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 30))
def test_an_epoch_has_each_example_once_and_can_start_anywhere(n_examples, batch_size, first_step):
    batches = [batch.tolist() for batch in islice(shuffled_batches(n_examples, batch_size, 3), 45)]
    epoch = batches[: steps_per_epoch(n_examples, batch_size)]
    assert sorted(index for batch in epoch for index in batch) == list(range(n_examples))
    assert max(map(len, batches)) <= batch_size
    assert next(shuffled_batches(n_examples, batch_size, 3, first_step)).tolist() == batches[first_step]


def test_texts_of_the_eval_data_are_not_trained_on(prepare, tmp_path):
    (tmp_path / "eval.csv").write_text(table(rows=[(ROWS[0][0].upper(), "Non"), ("new", "Oui")]), "utf-8")
    dataset, _ = prepare("classify", table(), eval_data=tmp_path / "eval.csv")
    assert (len(dataset.train), len(dataset.held_out)) == (11, 2)
    assert "left out 1 row found in --eval-data (line 2)" in dataset.notes[0]
    (tmp_path / "eval.csv").write_text(table(rows=[("new", "Si")]))
    with pytest.raises(gpt2kit.Error, match="line 2: the training data has no label 'Si'"):
        prepare("classify", table(), eval_data=tmp_path / "eval.csv")


@pytest.mark.parametrize("task", ["text", "classify"])
@pytest.mark.parametrize("part", ["data", "eval_data"])
def test_no_column_goes_unread_in_silence(prepare, tmp_path, task, part):
    def rows(word):
        return [
            {"text": f"{word} number {n} of four", "label": "ab"[n % 2], "source": "book"} for n in range(4)
        ]

    def run(changed):
        given = {"data": rows("Row"), "eval_data": rows("Other")} | {part: changed}
        paths = {name: save_json_lines(tmp_path / f"{name}.jsonl", each) for name, each in given.items()}
        try:
            dataset, _ = prepare(task, **paths)
        except gpt2kit.Error as error:
            return None, str(error)
        return dataset.fingerprint(), "\n".join(dataset.notes)

    assert_nothing_is_unread(rows("Changed"), run)


def test_a_text_in_place_of_a_path_is_named(train):
    with pytest.raises(gpt2kit.Error, match=r"pass it in a list"):
        train("text", data="Once upon a time. " * 500)


@given(st.integers(2, 90), st.integers(1, 9), st.integers(0, 8), st.integers(0, 5))
def test_a_shifted_window_never_has_a_held_out_target(n_tokens, length, offset, seed):
    windows = Windows(np.arange(n_tokens), length)
    train = windows[np.random.default_rng(seed).random(len(windows)) < 0.7]
    allowed = {target for example in train for target in example.targets}
    for index in range(len(train)):
        tokens, targets = train.shifted(index, offset % length)
        assert len(targets) and set(targets) <= allowed and (tokens + 1 == targets).all()


def test_cut_texts_are_counted(prepare):
    dataset, _ = prepare("classify", table(), sequence_length=5, eval_fraction=0)
    assert {len(example.tokens) for example in dataset.train} == {5}
    assert "cut 12 rows to the first 5 tokens" in dataset.notes[0]


def test_only_the_answer_and_its_end_token_are_targets(prepare):
    rows = [("Add.", "1 2", "3"), ("i" * 90, "", "no room"), ("Count.", "", "9" * 90)]
    content = "\n".join(
        json.dumps(dict(zip(("instruction", "input", "output"), row, strict=True))) for row in rows
    )
    dataset, tokenizer = prepare("instruct", content, eval_fraction=0)
    whole, cut = dataset.train
    assert tokenizer.decode(whole.tokens) == "### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n3"
    assert tokenizer.decode(whole.targets) == "3<|endoftext|>"
    assert len(cut.tokens) == 96 and set(tokenizer.decode(cut.targets)) == {"9"}
    assert "left out 1 row with no room for an answer in 96 tokens (line 2)" in dataset.notes[0]
    assert "cut the answer of 1 row to fit 96 tokens (line 3)" in dataset.notes[1]
    with pytest.raises(gpt2kit.Error, match="line 1: no instruction leaves room"):
        prepare("instruct", content, eval_fraction=0, sequence_length=8)


def test_a_folder_is_its_documents_with_end_of_text_between(prepare, tmp_path):
    contents = {
        "a.txt": "First café.\r\n".encode(),
        "b/c.md": "Second.<|endoftext|>Third.<|endoftext|>".encode("utf-16"),
        "b/copy.txt": b"Third.",
        "empty.txt": b" \n",
        "photo.png": b"\x89PNG\0\0\0\1",
        ".git/config": b"hidden",
    }
    for name, content in contents.items():
        (tmp_path / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "corpus" / name).write_bytes(content)
    dataset, tokenizer = prepare("text", tmp_path / "corpus", eval_fraction=0, sequence_length=5)
    targets = tokenizer.decode(np.concatenate([example.targets for example in dataset.train]))
    assert "F" + targets == "First café.\n<|endoftext|>Second.<|endoftext|>Third.<|endoftext|>"
    assert all((example.tokens[1:] == example.targets[:-1]).all() for example in dataset.train)
    assert [note.split(": ")[-1] for note in dataset.notes] == [
        "left out 1 file, empty (empty.txt)",
        "left out 1 file, not text (photo.png)",
        "left out 1 repeated document",
    ]


@pytest.mark.parametrize(
    ("content", "message"), [("", "no text"), ("Hi.", "only 4 tokens"), (b"\0\1\2", "not plain text")]
)
def test_too_little_text_is_refused(prepare, content, message):
    with pytest.raises(gpt2kit.Error, match=message):
        prepare("text", content, "data.txt")


def test_a_corpus_is_held_as_two_bytes_a_token(prepare, tmp_path):
    (tmp_path / "big.txt").write_text("".join(f"line {n}\n" for n in range(30_000)), newline="\n")
    prepare("text", "warm up, so that imports are not counted " * 9, "small.txt", eval_fraction=0)
    tracemalloc.start()
    dataset, _ = prepare("text", tmp_path / "big.txt")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    n_tokens = sum(len(example.targets) for part in (dataset.train, dataset.held_out) for example in part)
    assert n_tokens == (tmp_path / "big.txt").stat().st_size
    assert held < 2.6 * n_tokens


def targets_of(dataset):
    return np.concatenate([example.targets for example in dataset.train]).tolist()


def test_a_workbook_a_list_and_a_legacy_encoding_give_the_clean_dataset(prepare, tmp_path):
    book = openpyxl.Workbook()
    for row in [("text", "label"), *ROWS]:
        book.active.append(row)
    book.save(tmp_path / "rows.xlsx")
    datasets = [
        prepare("classify", table()),
        prepare("classify", tmp_path / "rows.xlsx"),
        prepare("classify", ({"text": text, "label": label} for text, label in ROWS)),
        prepare("classify", table().encode("cp1252"), encoding="windows-1252"),
        prepare("classify", table(header=()), header=False),
    ]
    assert len({dataset.fingerprint() for dataset, _ in datasets}) == 1
    with pytest.raises(gpt2kit.Error, match=r"line 2.*--encoding"):
        prepare("classify", table().encode("cp1252"))


def test_a_file_of_a_folder_in_another_encoding_is_never_skipped(prepare, tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus" / "a.txt").write_bytes(b"The kettle is on the stove.")
    (tmp_path / "corpus" / "b.txt").write_bytes("Чайник".encode("cp1251"))
    with pytest.raises(gpt2kit.Error, match=r"b\.txt.*--encoding"):
        prepare("text", tmp_path / "corpus")
    dataset, tokenizer = prepare("text", tmp_path / "corpus", encoding="cp1251", eval_fraction=0)
    assert tokenizer.decode(targets_of(dataset)).endswith("<|endoftext|>Чайник<|endoftext|>")


@pytest.mark.parametrize("task", ["text", "classify", "instruct"])
def test_rows_with_an_empty_field_are_left_out_and_counted(prepare, task):
    rows = [{"text": text, "label": label, "instruction": text, "output": label} for text, label in ROWS]
    clean, _ = prepare(task, rows)
    gap = {"text": " ", "label": "Oui", "instruction": "Spell 4.", "output": None}
    dataset, _ = prepare(task, [*rows[:3], gap, *rows[3:]])
    assert dataset.fingerprint() == clean.fingerprint()
    assert any("left out 1 row with an empty" in note and "(item 4)" in note for note in dataset.notes)


def test_token_ids_give_the_dataset_of_their_text_and_a_file_of_them_stays_on_disk(prepare, tmp_path):
    texts = [text for text, _ in ROWS]
    expected, tokenizer = prepare("text", texts)
    ids = tokenizer.encode("<|endoftext|>".join([*texts, ""]))
    np.array(ids, np.uint16).tofile(tmp_path / "train.bin")
    np.save(tmp_path / "train.npy", np.array(ids, np.int32))
    for data in (ids, np.array(ids), tmp_path / "train.npy", tmp_path / "train.bin"):
        dataset, _ = prepare("text", data)
        assert dataset.fingerprint() == expected.fingerprint()
    assert not dataset.train[0].tokens.flags.writeable  # a view of the mapped file
    with pytest.raises(gpt2kit.Error, match="the same as"):
        prepare("text", tmp_path / "train.bin", eval_data=tmp_path / "train.npy")
    with pytest.raises(gpt2kit.Error, match="257 is outside"):
        prepare("text", [*ids, 257])
    with pytest.raises(gpt2kit.Error, match="give text to train a tokenizer"):
        prepare("text", ids, from_scratch=True, tokenizer="char")


TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yo"), ("user", "Go?"), ("assistant", "No")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[role], "value": text} for role, text in TURNS[1:]]


def learned(example, tokenizer):
    return tokenizer.decode(example.targets[example.targets >= 0])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": MESSAGES},
        {"messages": json.dumps(MESSAGES)},
        {"prompt": "Hi", "messages": [*MESSAGES, {"role": "user", "content": "Bye"}]},
        {"system": "Be brief.", "conversations": SHAREGPT},
    ],
)
def test_only_the_assistants_turns_are_targets(prepare, tmp_path, row):
    roomy = {"from_scratch": True, "context_length": 128, "eval_fraction": 0}
    dataset, tokenizer = prepare("instruct", [row], **roomy)
    [example] = dataset.train
    assert tokenizer.decode(example.tokens) == (
        "Be brief.\n\n### Instruction:\nHi\n\n### Response:\nYo<|endoftext|>"
        "### Instruction:\nGo?\n\n### Response:\nNo"
    )
    assert learned(example, tokenizer) == "Yo<|endoftext|>No<|endoftext|>"
    following = np.append(example.tokens[1:], tokenizer.eos_id)[-len(example.targets) :]
    assert ((example.targets == following) | (example.targets == -100)).all()


def test_conversations_that_are_weighted_cut_or_empty(prepare):
    conversations = [
        [MESSAGES[1], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]],
        [*MESSAGES[1:3], {"role": "user", "content": "?" * 90}, MESSAGES[4]],
        [MESSAGES[1], {"role": "assistant", "content": None}, *MESSAGES[3:]],
        MESSAGES[:2],
    ]
    dataset, tokenizer = prepare("instruct", [{"messages": each} for each in conversations], eval_fraction=0)
    assert [learned(example, tokenizer) for example in dataset.train] == [
        "No<|endoftext|>",
        "Yo<|endoftext|>",
    ]
    assert "(items 3, 4)" in dataset.notes[0] and "to fit 96 tokens (item 2)" in dataset.notes[1]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("Hello", "'messages' must be a list"),
        ([{"role": "tool", "content": "4"}], "message 1: role must be"),
        ([MESSAGES[1], {"role": "assistant", "tool_calls": [{"id": "1"}]}], "message 2: 'tool_calls'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "message 1: content must be a string"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_line(prepare, tmp_path, messages, problem):
    content = "\n".join(json.dumps({"messages": each}) for each in (MESSAGES, messages))
    with pytest.raises(gpt2kit.Error, match=f"line 2: {problem}"):
        prepare("instruct", content, "chats.jsonl", model=tmp_path / "no-such-model")
