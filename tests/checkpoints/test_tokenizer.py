import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from checkpoints.tokenizer_kinds import SENTENCES, save_sentencepiece, save_tokenizer, write_json
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import gpt2kit
from gpt2kit import tokenizer as tokenizer_module
from gpt2kit.checkpoints import open_checkpoint, save_checkpoint
from gpt2kit.checkpoints.tokenizer_files import gpt2_tokenizer, open_tokenizer, tokenizer_folder
from gpt2kit.tokenizer import NO_TOKEN

PARTS = [" ", "  ", "\n", "\n\n", "\t", "\xa0", "\u3000", "\x1c", "\x85", "'s", "'", "the", "Word", "12", "."]
texts = st.lists(st.sampled_from([*PARTS, "é", "語", "🦉", "<|endoftext|>"]), max_size=40).map("".join)


@pytest.fixture(scope="module")
def gpt2():
    return gpt2_tokenizer()


def test_the_46_published_cases(data, gpt2, tiny_folder):
    cases = data / "tokenizer" / "ggml-vocab-gpt-2.gguf"
    inputs = cases.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in cases.with_suffix(".gguf.out").read_text().splitlines()
    ]
    assert len(inputs) == 46
    for tokenizer in (gpt2, open_tokenizer(tiny_folder), open_tokenizer(data / "openai")):
        assert [tokenizer.encode(text) for text in inputs] == expected
        assert [tokenizer.decode(tokens) for tokens in expected] == inputs


def test_known_tokens(gpt2):
    assert (gpt2.eos_id, gpt2.vocab_size) == (50256, 50257)
    assert gpt2.encode("<|endoftext|>", special=False) == [27, 91, 437, 1659, 5239, 91, 29]
    assert gpt2.encode("<|endoftext|>") == [50256]
    assert gpt2.encode("Fine.\n\n") == [34389, 13, 628]
    assert gpt2.encode("Fine.\n\nNext") == [34389, 13, 198, 198, 10019]
    assert gpt2.decode([271, 340, 5633]) == "is it ?"
    assert gpt2.decode(np.array([8582, 99, 231])) == "🦉"
    assert gpt2.decode([8582, 99]) == "\ufffd"
    assert gpt2.decode(gpt2.encode("a\udcffb")) == "a\ufffdb"


def test_every_token_has_tiktokens_bytes(gpt2, tiktoken_gpt2):
    assert list(map(gpt2.token_bytes, range(50257))) == tiktoken_gpt2.decode_tokens_bytes(range(50257))


@given(text=texts | st.text(st.characters(max_codepoint=0x2FF)))
def test_encodes_as_tiktoken(gpt2, tiktoken_gpt2, text):
    assert gpt2.encode(text) == tiktoken_gpt2.encode(text, allowed_special="all")
    assert gpt2.encode(text, special=False) == tiktoken_gpt2.encode_ordinary(text)
    assert gpt2.decode(gpt2.encode(text)) == text


@given(batch=st.lists(texts, max_size=6))
def test_cutting_and_batching_change_no_token(gpt2, tiktoken_gpt2, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer_module, "_PIECE_LENGTH", 2)
        patch.setattr(tokenizer_module, "_PIECES_AT_ONCE", 2)
        batch = [*batch, "a", " b"]
        assert gpt2.encode_batch(batch) == [
            tiktoken_gpt2.encode(text, allowed_special="all") for text in batch
        ]


def test_threads_do_not_share_the_special_switch(gpt2):
    with ThreadPoolExecutor(4) as pool:
        lengths = pool.map(lambda i: len(gpt2.encode("<|endoftext|>", special=i % 2 == 0)), range(400))
    assert list(lengths) == [1, 7] * 200


@pytest.mark.parametrize("token", [-1, 50257, 2**70, 1.5, None, [1]])
def test_a_bad_id_is_an_error(gpt2, token):
    with pytest.raises(gpt2kit.Error, match="outside the tokenizer's vocabulary"):
        gpt2.decode([token])


@pytest.mark.parametrize("whole", [False, True])
def test_added_tokens_are_transformers(saved, vocabulary_files, tmp_path, whole):
    for name, path in vocabulary_files.items():
        shutil.copyfile(path, saved / name)
    (saved / "added_tokens.json").write_text(json.dumps({"<pad>": 50257, "<end>": 50258, "café": 50259}))
    (saved / "special_tokens_map.json").write_text(json.dumps({"pad_token": "<pad>", "eos_token": "<end>"}))
    theirs = AutoTokenizer.from_pretrained(saved)
    if whole:
        theirs.save_pretrained(saved)
    ours, text = open_tokenizer(saved), "A café<pad> shuts.<end><|endoftext|>"
    assert {50257, 50258, 50259} < set(ours.encode(text))
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == text
    assert (ours.eos_id, ours.vocab_size) == (50258, 50260)


@pytest.mark.parametrize("kind", [tokenizers.SentencePieceBPETokenizer, tokenizers.BertWordPieceTokenizer])
def test_another_kind_of_tokenizer_spells_its_tokens(kind, tmp_path):
    trained = kind()
    trained.train_from_iterator(["the cat sat on a mat, as hats do"] * 3, show_progress=False)
    trained.save(str(tmp_path / "mine.json"))
    ours = open_tokenizer(tmp_path / "mine.json")
    tokens = ours.encode("the cats sat on a hat")
    assert ours.decode(tokens) == " the cats sat on a hat"
    tokenizer_folder.write(ours, tmp_path, 16)
    assert (
        AutoTokenizer.from_pretrained(tmp_path).encode("the cats sat on a hat", add_special_tokens=False)
        == tokens
    )


def test_gpt2s_never_stands_in_for_a_tokenizer_that_has_gone(tiny_folder, tmp_path):
    checkpoint = open_checkpoint(shutil.copytree(tiny_folder, tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(gpt2kit.Error, match="no longer holds the model's tokenizer"):
        checkpoint.load_tokenizer()


def test_nanogpts_characters(tmp_path):
    meta = tmp_path / "meta.pkl"
    meta.write_bytes(pickle.dumps({"vocab_size": 4, "stoi": {"\n": 0, " ": 1, "a": 2, "é": 3}}))
    ours = open_tokenizer(meta)
    assert (ours.encode("a é\n"), ours.decode([2, 1, 3, 0]), ours.eos_id) == ([2, 1, 3, 0], "a é\n", NO_TOKEN)
    with pytest.raises(gpt2kit.Error, match="character that the model's tokenizer lacks"):
        ours.encode("ab")
    meta.write_bytes(pickle.dumps({"stoi": print}))
    with pytest.raises(gpt2kit.Error, match=r"would run builtins\.print"):
        open_tokenizer(meta)


@pytest.mark.parametrize("name", ["vocab.json", "merges.txt"])
@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_vocabulary_file_cut_short_is_named(vocabulary_files, tmp_path, name, keep):
    for other, path in vocabulary_files.items():
        shutil.copyfile(path, tmp_path / other)
    lines = (tmp_path / name).read_bytes().splitlines(keepends=True)
    (tmp_path / name).write_bytes(b"".join(lines[: int(keep * len(lines))]) or lines[0][: int(keep * 100)])
    with pytest.raises(gpt2kit.Error, match=name):
        open_tokenizer(tmp_path)


def test_windows_line_ends(vocabulary_files, tmp_path, gpt2):
    for name, path in vocabulary_files.items():
        with open(path, encoding="utf-8") as original:  # noqa: PTH123
            (tmp_path / name).write_text(original.read(), encoding="utf-8", newline="\r\n")
    assert open_tokenizer(tmp_path).encode("Every effort moves you") == [6109, 3626, 6100, 345]


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram"},
        {"model_type": "unigram", "user_defined_symbols": ["\n", "<br>"]},
        {"model_type": "bpe", "user_defined_symbols": ["<br>"]},
        {
            "model_type": "unigram",
            "byte_fallback": True,
            "add_dummy_prefix": False,
            "user_defined_symbols": ["<br>"],
        },
        {
            "model_type": "bpe",
            "byte_fallback": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
    ],
    ids=str,
)
def test_sentencepiece_models_encode_as_the_library_does(tmp_path, options):
    theirs = save_sentencepiece(tmp_path, **options)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "T5Tokenizer", "extra_ids": 0})
    ours = open_tokenizer(tmp_path)
    assert (ours.eos_ids, ours.suffix_ids, ours.vocab_size) == ((2,), (2,), theirs.vocab_size())
    (tmp_path / "saved").mkdir()
    tokenizer_folder.write(ours, tmp_path / "saved", 16)
    converted = AutoTokenizer.from_pretrained(tmp_path / "saved")
    parts = [
        *" ".join(SENTENCES).split(),
        " ",
        " ",
        "\n",
        "\u3000",
        "ｶﾞﾗｽ",
        "か\u3099",
        "\uff34he",
        "<br>",
        "e\u0323\u0302",
        "▁",
        "🦉",
    ]

    @given(st.lists(st.sampled_from(parts), max_size=12).map("".join))
    def compare(text):
        assert ours.encode(text) == theirs.encode(text)
        assert converted.encode(text, add_special_tokens=False) == theirs.encode(text)

    compare()
    assert ours.decode(ours.encode(SENTENCES[0])).strip() == SENTENCES[0]


def test_a_sentencepiece_model_that_cannot_be_followed(tmp_path):
    save_sentencepiece(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "CpmTokenizer"})
    with pytest.raises(gpt2kit.Error, match="CpmTokenizer, whose rules"):
        open_tokenizer(tmp_path)
    content = (tmp_path / "spiece.model").read_bytes()
    for length in (1, 30, 500, len(content) - 1):
        (tmp_path / "spiece.model").write_bytes(content[:length])
        with pytest.raises(gpt2kit.Error, match=r"spiece\.model is damaged"):
            open_tokenizer(tmp_path)


def test_sentencepiece_rules_of_the_users_own_are_refused(tmp_path):
    (tmp_path / "rules.tsv").write_text("63 68\t6B\n")  # "ch" becomes "k"
    save_sentencepiece(tmp_path, normalization_rule_tsv=str(tmp_path / "rules.tsv"))
    with pytest.raises(gpt2kit.Error, match="normalization rules of its own"):
        open_tokenizer(tmp_path)


@pytest.mark.parametrize("settings", [{"split_special_tokens": True}, {"add_prefix_space": False}], ids=str)
def test_a_setting_that_is_not_followed_is_refused(tmp_path, settings):
    save_sentencepiece(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", **settings})
    with pytest.raises(gpt2kit.Error, match=r"split_special_tokens|prefix space"):
        open_tokenizer(tmp_path)


def test_a_prefix_space_is_followed_in_other_byte_level_classes(tmp_path):
    save_tokenizer("whole", tmp_path)
    settings = {"tokenizer_class": "GPTNeoXTokenizer", "add_prefix_space": True}
    write_json(tmp_path / "tokenizer_config.json", settings)
    assert open_tokenizer(tmp_path).encode("cat") == AutoTokenizer.from_pretrained(tmp_path).encode("cat")


def test_a_continuation_gets_no_prefix_space(tmp_path):
    plain = open_tokenizer(save_tokenizer("whole", tmp_path / "plain"))
    spaced = open_tokenizer(save_tokenizer("prefix space", tmp_path / "spaced"))
    save_sentencepiece(tmp_path)
    pieces = open_tokenizer(tmp_path / "spiece.model")
    for text in ("the cat", " the cat", "'s", "12 a", ".", ""):
        assert spaced.encode(text, continues=True) == plain.encode(text)
        assert pieces.decode(pieces.encode(text, continues=True)) == text
    assert spaced.encode("the cat") == plain.encode(" the cat")


@pytest.mark.parametrize("kind", ["pair with settings", "wordpiece"])
def test_a_transformers_tokenizer_object(saved, tmp_path, kind):
    theirs = AutoTokenizer.from_pretrained(save_tokenizer(kind, tmp_path / "tokenizer"))
    ours = pickle.loads(pickle.dumps(open_checkpoint(saved, tokenizer=theirs).tokenizer))
    assert ours.add_special_tokens(ours.encode(SENTENCES[1]), 99) == theirs.encode(SENTENCES[1])
    with pytest.raises(gpt2kit.Error, match="a tokenizer is a size"):
        open_checkpoint(saved, tokenizer=5)


@pytest.mark.parametrize("stored", ["chat_template.jinja", "text", "list"])
def test_a_chat_template_is_read_and_saved(saved, tmp_path, stored):
    template = "{% for m in messages %}{{ m.content }} é\n{{ eos_token }}{% endfor %}"
    save_tokenizer("pair", saved)
    if stored.endswith(".jinja"):
        (saved / stored).write_text(template, encoding="utf-8")
    else:
        several = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": template}]
        write_json(
            saved / "tokenizer_config.json", {"chat_template": template if stored == "text" else several}
        )
    assert open_checkpoint(saved).chat_template == template
    save_checkpoint(open_checkpoint(saved), tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template
