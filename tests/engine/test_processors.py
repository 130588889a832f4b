import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpt2kit

prompts = st.lists(st.integers(0, 38), min_size=1, max_size=20)
processors = st.fixed_dictionaries(
    {},
    optional={
        "repetition_penalty": st.sampled_from([0.7, 1.3, 3.0]),
        "no_repeat_ngram_size": st.integers(2, 4),
        "min_new_tokens": st.integers(1, 18),
    },
)


def transformers_texts(oracle, prompt, **options):
    """Each text's new tokens, up to an end token."""
    rows = oracle.generate(torch.tensor([prompt]), **options)[:, len(prompt) :].tolist()
    return [row[: min((row.index(end) for end in (3, 5) if end in row), default=len(row))] for row in rows]


@pytest.fixture(scope="module")
def on_torch(small_folder):
    return gpt2kit.load(small_folder, device="cpu", engine="torch")


@settings(max_examples=15)
@given(prompts, processors)
def test_greedy_tokens_equal_transformers(small, on_torch, small_oracle, prompt, options):
    (expected,) = transformers_texts(small_oracle, prompt, max_new_tokens=18, **options)
    assert small.generate(prompt, 18, **options).tokens == expected
    assert on_torch.generate(prompt, 18, **options).tokens == expected


@settings(max_examples=15)
@given(prompts, processors, st.integers(2, 7), st.sampled_from([-1.0, 0.0, 1.0, 2.0]))
def test_beams_equal_transformers(small, on_torch, small_oracle, prompt, options, beams, length_penalty):
    options |= {"num_beams": beams, "num_return_sequences": beams - 1, "length_penalty": length_penalty}
    expected = transformers_texts(small_oracle, prompt, max_new_tokens=18, **options)
    for lm in (small, on_torch):
        assert [done.tokens for done in lm.generate(prompt, 18, **options)] == expected


def test_no_token_comes_twice_until_none_is_left(small):
    tokens = small.generate([7], 39, no_repeat_ngram_size=1, ignore_eos=True).tokens
    assert sorted([7, *tokens]) == list(range(40))
    for options in ({}, {"top_k": 5}, {"logprobs": 1}, {"num_beams": 2}):
        with pytest.raises(ValueError, match=r"every token .* no_repeat_ngram_size"):
            small.generate([7], 40, no_repeat_ngram_size=1, ignore_eos=True, **options)


def test_a_dead_end_after_the_end_of_the_text_is_no_error(small):
    prompt = [token for token in range(40) if token != 3]
    assert small.generate(prompt, 9, no_repeat_ngram_size=1).finish_reason == "stop"


def test_frequency_and_presence_penalties_and_biases_are_added(small, small_oracle):
    tokens = [7, 8]
    for _ in range(20):
        logits = small_oracle(torch.tensor([tokens])).logits[0, -1].detach()
        counts = torch.bincount(torch.tensor(tokens[2:], dtype=torch.long), minlength=40)
        logits[9] += 4
        tokens.append(int((logits - 0.7 * counts - 0.4 * (counts > 0)).argmax()))
    options = {"frequency_penalty": 0.7, "presence_penalty": 0.4, "logit_bias": {9: 4}}
    assert small.generate([7, 8], 20, ignore_eos=True, **options).tokens == tokens[2:]


@pytest.mark.parametrize("options", [{"seed": 1}, {"top_k": 5, "seed": 2}, {"num_beams": 3}])
def test_a_bad_word_is_never_spelled_in_any_way(lm, options):
    ids = [
        token
        for piece in (" danger", " dangerous", " dang", "er", "ers", " d", "anger")
        for token in lm.tokenizer.encode(piece)
    ]
    bias = dict.fromkeys(ids, 30) | dict.fromkeys(lm.tokenizer.encode(" dang"), 33)
    options |= {"logit_bias": bias, "frequency_penalty": 0.5}
    assert " danger" in lm.generate("a", 40, **options).text
    text = lm.generate("a", 40, bad_words=[" danger"], **options).text
    assert " danger" not in text
    assert " dang" in text and "er" in text


def test_bad_words_span_the_prompt_and_characters_but_spare_the_end_token(lm):
    (er,) = lm.tokenizer.encode("er")
    assert lm.generate("in dang", 1, logit_bias={er: 100}, bad_words=" danger").text != "er"
    owl = dict.fromkeys(lm.tokenizer.encode("🦉"), 100)
    assert "🦉" in lm.generate("a", 400, logit_bias=owl, seed=0, temperature=5).text
    assert "🦉" not in lm.generate("a", 400, logit_bias=owl, seed=0, temperature=5, bad_words=["🦉"]).text
    ending = {"logit_bias": {50256: 100}, "bad_words": ["end"]}
    assert lm.generate("a", 3, **ending).finish_reason == "stop"
    assert "end" not in lm.generate("a", 3, ignore_eos=True, **ending).text


def test_padding_ids_in_a_prompt_are_no_obstacle(tmp_path):
    from support import save_tiny_model

    lm = gpt2kit.load(save_tiny_model(tmp_path, vocab_size=50304))
    lm_options = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words": ["ab"]}
    for options in ({}, {"top_p": 0.9}, {"num_beams": 2}):
        assert max(lm.generate([50300, 50300], 4, **lm_options, **options).tokens) <= 50256


@settings(max_examples=15)
@given(
    prompts,
    st.dictionaries(st.integers(6, 38), st.floats(-3, 3), min_size=1, max_size=9),
    st.sampled_from([1, 3]),
)
def test_a_bias_comes_before_the_repetition_penalty_as_in_transformers(
    small, on_torch, small_oracle, prompt, bias, beams
):
    options = {"max_new_tokens": 18, "repetition_penalty": 2.0, "num_beams": beams}
    sequence_bias = [[[token], amount] for token, amount in bias.items()]
    (expected,) = transformers_texts(small_oracle, prompt, sequence_bias=sequence_bias, **options)
    for lm in (small, on_torch):
        assert lm.generate(prompt, logit_bias=bias, **options).tokens == expected
