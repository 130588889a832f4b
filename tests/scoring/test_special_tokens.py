"""Scoring follows each model's own start token and prefix space."""

import json
import math

import numpy as np
import pytest
import torch
from support import log_softmax, oracle_logits, tiny_oracle
from tokenizers import ByteLevelBPETokenizer, processors
from transformers import PreTrainedTokenizerFast

import gpt2kit

TEXT = "Tea is warm."


def make(folder, prefix_space=False, adds_start=False, **special_tokens):
    """A model with a small vocabulary, and its tokenizer, as transformers has them."""
    bpe = ByteLevelBPETokenizer(add_prefix_space=prefix_space)
    bpe.train_from_iterator([TEXT] * 3, 300, special_tokens=["<s>", "</s>"], show_progress=False)
    if adds_start:
        bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, add_prefix_space=prefix_space, **special_tokens
    )
    ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in special_tokens.items()}
    model = tiny_oracle(vocab_size=len(tokenizer), **ids)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def expected(model, ids):
    return log_softmax(oracle_logits(model, ids))[range(len(ids) - 1), ids[1:]].tolist()


def rows(run, folder, table, *options):
    status, out, err = run("score", "a.csv", table, "--json", *options, model=folder)
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


def test_a_row_follows_the_start_token_and_not_the_end_token(run, tmp_path):
    model, tokenizer = make(tmp_path, bos_token="<s>", eos_token="</s>")
    [row] = rows(run, tmp_path, f"text\n{TEXT}\n")
    assert row["logprobs"] == pytest.approx(expected(model, tokenizer.encode(f"<s>{TEXT}")), abs=1e-4)


def test_a_start_token_that_the_tokenizer_adds_comes_once(run, tmp_path):
    model, tokenizer = make(tmp_path, adds_start=True, bos_token="<s>", eos_token="</s>")
    logprobs = expected(model, tokenizer.encode(TEXT))
    lm = gpt2kit.load(tmp_path, device="cpu")
    for score in (lm.score(TEXT), lm.score(f"<s>{TEXT}"), lm.score(TEXT, "<s>")):
        assert score.logprobs == pytest.approx(logprobs, abs=1e-4)
    assert lm.score(" is warm.", "Tea").logprobs == pytest.approx(logprobs[1:], abs=1e-4)
    assert rows(run, tmp_path, f"text\n{TEXT}\n")[0]["logprobs"] == pytest.approx(logprobs, abs=1e-4)


def test_without_a_start_token_the_first_token_is_given(run, tmp_path):
    model, tokenizer = make(tmp_path)
    table = f"text,item\n{TEXT},1\nTea,2\nTea,3\nis warm.,3\n"
    whole, alone, opening, rest = rows(run, tmp_path, table, "--group-by", "item")
    assert whole["logprobs"] == pytest.approx(expected(model, tokenizer.encode(TEXT)), abs=1e-4)
    assert (alone["n_tokens"], alone["bits"], opening["bits"]) == (0, None, None)
    assert rest["logprobs"] == whole["logprobs"]


def test_with_a_prefix_space_the_first_word_is_like_any_other(run, tmp_path):
    model, tokenizer = make(tmp_path, prefix_space=True, bos_token="</s>", eos_token="</s>")
    ids = [1, *tokenizer.encode(TEXT)]
    assert tokenizer.decode(ids[1]) == " Tea"
    ends_word = [tokenizer.decode(token).startswith(" ") or token == 1 for token in range(len(tokenizer))]
    before, after = np.exp(log_softmax(oracle_logits(model, ids)))[:2]
    probability = before[ids[1]] * after[ends_word].sum() / before[ends_word].sum()
    first, *_ = rows(run, tmp_path, f"text\n{TEXT}\n", "--words")
    assert (first["text"], first["start"]) == ("Tea", 0)
    assert first["bits"] == pytest.approx(-math.log2(probability), abs=1e-4)

    lm = gpt2kit.load(tmp_path, device="cpu")
    assert lm.score(".", "Tea is warm").tokens == ids[-1:]
    assert lm.score(TEXT).n_bytes == len(" is warm.")


def test_a_tokenizer_that_changes_spaces_has_plain_totals_but_no_words(run, tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"今天水清"]), "utf-8")
    model = tiny_oracle(vocab_size=8, tokenizer_class="BertTokenizer")
    model.save_pretrained(tmp_path)
    table = "frame,text\n今天,水清\n"
    [row] = rows(run, tmp_path, table, "--context-column", "frame")
    logprob = sum(expected(model, [2, 4, 5, 6, 7])[2:])
    assert (row["bits"], row["plain_bits"]) == (None, pytest.approx(-logprob / math.log(2), abs=1e-4))
    assert "has no words" in run("score", "a.csv", table, "--words", model=tmp_path)[2]


def test_ids_need_no_tokenizer(run, tmp_path):
    model = tiny_oracle(vocab_size=100, bos_token_id=0, eos_token_id=0)
    model.save_pretrained(tmp_path)
    ids = np.arange(1, 40, dtype=np.uint16)
    batch = torch.tensor([ids.tolist()])
    out = run("score", "val.bin", ids.tobytes(), "--json", model=tmp_path)[1]
    assert json.loads(out)["loss"] == pytest.approx(model(batch, labels=batch).loss.item(), abs=1e-4)
    with pytest.raises(gpt2kit.Error, match="no tokenizer"):
        _ = gpt2kit.load(tmp_path, device="cpu").score(ids).words
