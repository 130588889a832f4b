import math
import pickle
import re
import tracemalloc
from html import unescape

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracle_logits

import gpt2kit

EOT = "<|endoftext|>"
TEXT = " ".join(f"Line {n}: the café's owl 🦉 blinked." for n in range(12))


def oracle_logprobs(oracle, tokens):
    """[token, vocabulary], for what follows each token."""
    return torch.from_numpy(oracle_logits(oracle, tokens)).double().log_softmax(-1).numpy()


def by_windows(oracle, tokens, stride):
    found = {}
    for start in range(0, len(tokens) - 1, stride):
        window = tokens[start : start + 65]
        for place, row in enumerate(oracle_logprobs(oracle, window[:-1]), 1):
            found.setdefault(start + place, row[window[place]])
    return list(found.values())


@pytest.mark.parametrize("stride", [None, 23])
def test_a_long_text_equals_transformers(lm, oracle, stride):
    tokens = lm.tokenizer.encode(TEXT)
    expected = by_windows(oracle, tokens, stride or 64)
    score = lm.score(TEXT, stride=stride)
    assert len(tokens) > 2 * 64
    assert score.tokens == tokens[1:]
    assert score.logprobs == pytest.approx(expected, abs=1e-4)
    total = -sum(expected)
    assert score.loss == pytest.approx(total / (len(tokens) - 1), rel=1e-5)
    assert score.perplexity == pytest.approx(math.exp(total / (len(tokens) - 1)), rel=1e-4)
    assert score.word_perplexity == pytest.approx(math.exp(total / (len(TEXT.split()) - 1)), rel=1e-4)
    assert score.bits_per_byte == pytest.approx(total / math.log(2) / len(TEXT[4:].encode()), rel=1e-4)


def test_the_text_keeps_its_own_tokens_after_a_context(lm, oracle):
    score = lm.score("ning", context="good mor")
    assert score.tokens == lm.tokenizer.encode("ning")
    tokens = lm.tokenizer.encode("good mor") + score.tokens
    assert score.logprobs == pytest.approx(by_windows(oracle, tokens, 64)[-1:], abs=1e-4)


def test_a_batch_equals_each_text_alone(lm):
    texts, contexts = [TEXT, "Two words", " more", "a\n\nb"], ["", "", "Once", EOT]
    for together, text, context in zip(lm.score(texts, contexts), texts, contexts, strict=True):
        alone = lm.score(text, context, words=False)
        assert together.tokens == alone.tokens
        assert together.logprobs == pytest.approx(alone.logprobs, abs=1e-5)
    assert lm.score([]) == []


def test_token_ids_score_as_their_text(lm, oracle):
    text, context = "The café\u2019s owl 🦉 blinked.", "Once upon a time"
    ids, context_ids = lm.tokenizer.encode(text), lm.tokenizer.encode(context)
    expected = lm.score(text)
    for form in (ids, np.array(ids, np.uint16), torch.tensor(ids)):
        score = lm.score(form)
        assert (score, score.text, score.words) == (expected, text, expected.words)
        assert (score.n_words, score.n_bytes) == (expected.n_words, expected.n_bytes)
    assert lm.score([ids, text], context_ids) == lm.score([text, ids], [context, context_ids])
    assert lm.score(np.array([ids, ids])) == [expected, expected]
    loss = oracle(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    assert expected.loss == pytest.approx(loss, abs=1e-5)


def test_entropy_is_that_of_the_prediction_before_each_token_and_word(lm, oracle):
    score = lm.score("Unbelievably, owls\nblink", EOT)
    rows = oracle_logprobs(oracle, [50256, *score.tokens])[:-1]
    entropies = -(np.exp(rows) * rows).sum(-1)
    assert score.entropies == pytest.approx(entropies, abs=1e-4)
    for word in score.words:
        assert word.entropy_bits == pytest.approx(entropies[word.token_start] / math.log(2), abs=1e-4)


ID_LISTS = st.lists(st.integers(0, 2), max_size=12)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_sharing_prefixes_changes_no_bit(tiny_folder, precision):
    lm = gpt2kit.load(tiny_folder, precision, device="cpu")
    stem = list(range(100, 170))

    @settings(max_examples=20)
    @given(st.lists(st.tuples(st.integers(1, 70), ID_LISTS, st.integers(0, 20)), min_size=1, max_size=6))
    def check(shapes):
        wholes = [[*stem[:shared], *own, 7] for shared, own, _ in shapes]
        cuts = [max(1, len(whole) - 1 - scored) for whole, (*_, scored) in zip(wholes, shapes, strict=True)]
        contexts = [whole[:cut] for whole, cut in zip(wholes, cuts, strict=True)]
        texts = [whole[cut:] for whole, cut in zip(wholes, cuts, strict=True)]
        together = lm.score(texts, contexts)
        again = [lm.score(text, context) for text, context in zip(texts, contexts, strict=True)]
        for text, context, *shared in zip(texts, contexts, together, again, strict=True):
            lm.prefix_cache.clear()
            alone = lm.score(text, context)
            for score in shared:
                assert (score, score.entropies, score.words) == (alone, alone.entropies, alone.words)

    check()


def test_a_score_survives_pickling(lm):
    score = lm.score("Two words")
    assert pickle.loads(pickle.dumps(score)).words == score.words


def test_a_notebook_shows_the_text_coloured_and_escaped(lm):
    text = 'Hi <script>alert("🦉")</script>\n& more'
    page = lm.score(text)._repr_html_()
    assert "<script" not in page
    assert "background: #" in page
    assert unescape(re.sub("<.*?>", "", page[: page.index("</pre>")])) == text
    assert "…</pre>" in lm.score(" a" * 2100, words=False)._repr_html_()


def test_end_of_text_can_be_plain_text(lm):
    assert lm.score(EOT, "a").tokens == [50256]
    assert lm.score(EOT, "a", special=False).tokens == [27, 91, 437, 1659, 5239, 91, 29]


def test_logits_are_never_all_held(lm):
    lm.score(TEXT)
    tracemalloc.start()
    tokens = lm.score(TEXT * 20).n_tokens
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tokens * lm.config.vocab_size * 4 / 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("",), "nothing to score: the text is empty"),
        (("", "A context"), "nothing to score"),
        (("Hello",), "one token"),
        ((["Two words", ""],), r"texts\[1\] is empty"),
        ((["a b", 2],), "item 1 is int"),
        (([1, 50257],), "token id 50257 is outside"),
        (([1.0, 2.0],), "whole numbers"),
        (([[1, 2], []],), r"texts\[1\] is empty"),
        ((b"bytes",), "not bytes"),
        ((["a b"], ["x", "y"]), "2 contexts for 1 texts"),
        *((("a b", "", stride), "stride must be a whole number from 1 to 64") for stride in (0, 65, 1.5)),
    ],
)
def test_bad_arguments(lm, arguments, message):
    with pytest.raises(gpt2kit.Error, match=message) as caught:
        lm.score(*arguments)
    assert isinstance(caught.value, ValueError)


@given(st.text("ab. \n\t\u00a0\u3000é涧🦉'", min_size=1, max_size=30))
def test_words_partition_the_text(lm, text):
    score = lm.score(text, EOT)
    assert [word.text for word in score.words] == text.split()
    assert all(text[word.start : word.end] == word.text and word.bits >= 0 for word in score.words)
    for word in score.words:
        assert lm.tokenizer.decode(score.tokens[word.token_start : word.token_end]).lstrip() == word.text
    if text == text.rstrip():
        assert sum(word.plain_bits for word in score.words) == pytest.approx(-score.logprob / math.log(2))


def test_a_given_first_token_leaves_its_word_without_a_surprisal(lm):
    first, second = lm.score("Unbelievably so").words
    assert (first.text, first.bits, first.plain_bits) == ("Unbelievably", None, None)
    assert second.bits > 0
    assert (first.token_start, first.token_end) == (0, second.token_start)


def test_a_first_word_is_one_of_those_without_a_space(lm, oracle):
    score = lm.score("So it", EOT)
    rows = np.exp(oracle_logprobs(oracle, [50256, *score.tokens]))
    spaces = np.array([lm.tokenizer.decode([token])[0] == " " for token in range(50257)])
    ends = rows[1, spaces].sum() + rows[1, 50256]
    expected = rows[0, score.tokens[0]] * ends / rows[0, ~spaces].sum()
    assert score.words[0].bits == pytest.approx(-math.log2(expected), abs=1e-5)


def test_a_line_break_ends_a_word(lm, oracle):
    tokens = lm.tokenizer.encode("So it ends\nhere")
    rows = oracle_logprobs(oracle, tokens)
    starts = np.array([lm.tokenizer.decode([token])[0] for token in range(50257)])
    ends_text = np.arange(50257) == 50256
    spaces, blanks = (starts == " ") | ends_text, np.char.isspace(starts) | ends_text
    ends = rows[1, tokens[2]] + np.log(np.exp(rows[2])[blanks].sum() / np.exp(rows[1])[spaces].sum())
    assert lm.score("So it ends\nhere").words[2].bits == pytest.approx(-ends / math.log(2), abs=1e-4)


def test_a_text_without_spaces_does_not_overflow(lm):
    assert lm.score("涧" * 40).word_perplexity == math.inf


@pytest.fixture(scope="module")
def gpt2():
    return gpt2kit.load("124M", device="cpu")


@pytest.mark.weights
def test_words_equal_the_wordsprobability_package(gpt2):
    # Its version 0.17 gave these, in nats: corrected, then the plain sum.
    expected = {
        "The horse raced past the barn fell.": (
            [3.251816, 9.465526, 7.36356, 4.471403, 1.323222, 4.747947, 16.329928],
            [3.278102, 9.194235, 7.615855, 4.401311, 1.415279, 4.398684, 16.453392],
        ),
        '"No," she said.': ([12.681161, 2.16559, 1.490863], [12.709516, 2.165229, 1.349187]),
    }
    for score, (corrected, plain) in zip(gpt2.score(list(expected), EOT), expected.values(), strict=True):
        # It counts end-of-text twice in a first word's divisor, which the paper does not.
        corrected[0] -= 0.002
        assert [word.bits * math.log(2) for word in score.words] == pytest.approx(corrected, abs=5e-4)
        assert [word.plain_bits * math.log(2) for word in score.words] == pytest.approx(plain, abs=5e-4)


@pytest.mark.weights
def test_the_verdict(gpt2, data):
    score = gpt2.score((data / "the-verdict.txt").read_text(encoding="utf-8"))
    assert (score.n_tokens, round(score.perplexity, 3)) == (5144, pytest.approx(34.510, abs=0.002))
