"""People's own models give transformers' ids, logits, text and label scores, or an error."""

import json
import shutil

import numpy as np
import pytest
import torch
from checkpoints.foreign import as_linear_layers, assert_same_logits, logits, randomised
from checkpoints.tokenizer_kinds import KINDS, SENTENCES, save_tokenizer, write_json
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import IS_TRANSFORMERS_4, tiny_config, tiny_oracle
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2ForSequenceClassification,
    pipeline,
)

import gpt2kit
from gpt2kit.checkpoints import open_checkpoint, save_checkpoint
from gpt2kit.tokenizer import NO_TOKEN

SHAPE = {"n_embd": 12, "n_head": 3, "n_layer": 2, "n_positions": 96}
WORDS = [*" ".join(SENTENCES).split(), " ", " ", "\n", "<s>", "<ask>", "<pad>"]
texts = st.lists(st.sampled_from(WORDS), max_size=3).map(lambda words: "".join(words) + " the cat")
switches = st.fixed_dictionaries(
    {},
    optional={
        "activation_function": st.sampled_from(["gelu", "relu"]),
        "n_inner": st.just(20),
        "layer_norm_epsilon": st.just(0.01),
        "scale_attn_weights": st.just(False),
        "scale_attn_by_inverse_layer_idx": st.just(True),
        "tie_word_embeddings": st.just(False),
    },
)
layouts = st.sampled_from(["safetensors", "shards", "pickle", "Trainer", "converted"])


@pytest.fixture(scope="module", params=KINDS)
def tokenizer_files(request, tmp_path_factory):
    """A folder of a tokenizer's files, transformers' reading of them, and the size of a model for them."""
    folder = save_tokenizer(request.param, tmp_path_factory.mktemp("tokenizer"))
    theirs = AutoTokenizer.from_pretrained(folder)
    return folder, theirs, len(theirs) - (request.param == "end outside")


def save(model, tokenizer_folder, layout, parent):
    folder = shutil.copytree(tokenizer_folder, parent / "model")
    if layout == "Trainer":
        folder = folder / "checkpoint-500"
    model.save_pretrained(folder, max_shard_size="8KB" if layout == "shards" else "1GB")
    if layout == "pickle":
        (folder / "model.safetensors").unlink()
        state = {f"network.{name}": tensor for name, tensor in as_linear_layers(model).items()}
        torch.save(state, folder / "pytorch_model.bin")
    if layout == "converted":
        save_checkpoint(open_checkpoint(folder), parent / "converted")
        return parent / "converted"
    return folder


def greedy(model, prompt, count):
    """transformers' new tokens."""
    inputs = torch.tensor([prompt]) if prompt else None
    mask = torch.ones_like(inputs) if prompt else None
    output = model.generate(
        inputs, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=0
    )
    return output[0, len(prompt) or 1 :].tolist()


@settings(max_examples=5, phases=[Phase.generate])  # shrinking saves a model at every step
@given(config=switches, layout=layouts, text=texts, seed=st.integers(0, 99), end_at=st.integers(0, 5))
def test_language_models(tokenizer_files, tmp_path_factory, config, layout, text, seed, end_at):
    tokenizer_folder, tokenizer, vocab_size = tokenizer_files
    model = tiny_oracle(seed, **SHAPE, **config, vocab_size=vocab_size, bos_token_id=1, eos_token_id=None)
    prompt = tokenizer.encode(text)
    if prompt[-1] == tokenizer.sep_token_id:
        prompt.pop()  # the text is not over yet
    ends = [vocab_size + 5, 0, greedy(model, prompt, 6)[end_at]]
    model.generation_config.eos_token_id = ends
    folder = save(model, tokenizer_folder, layout, tmp_path_factory.mktemp("case"))

    lm = gpt2kit.load(folder)
    assert lm.tokenizer.encode(text) == tokenizer.encode(text, add_special_tokens=False)
    np.testing.assert_allclose(lm.logits(prompt), logits(model, prompt), atol=2e-4)
    *expected, end = greedy(model, prompt, 8)
    assert end in ends
    completion = lm.generate(text, 8)
    assert (completion.tokens, completion.finish_reason) == (expected, "stop")
    whole = tokenizer.decode(prompt + expected, clean_up_tokenization_spaces=False)
    assert tokenizer.decode(prompt, clean_up_tokenization_spaces=False) + completion.text == whole
    start = tokenizer.encode("")[:1]
    assert lm.generate("", 1, ignore_eos=True).tokens == greedy(model, start, 1)
    if layout == "converted":
        assert AutoTokenizer.from_pretrained(folder).encode(text) == tokenizer.encode(text)
        assert greedy(AutoModelForCausalLM.from_pretrained(folder), prompt, 8) == [*expected, end]


HEADS = [
    (3, None),
    (2, "single_label_classification"),
    (3, "multi_label_classification"),
    (1, None),
    (1, "regression"),
    (2, "regression"),
]


@settings(max_examples=5, phases=[Phase.generate])  # shrinking saves a model at every step
@given(
    config=switches, layout=layouts, text=texts, head=st.sampled_from(HEADS), ending=st.sampled_from(WORDS)
)
def test_classifiers(tokenizer_files, tmp_path_factory, config, layout, text, head, ending):
    tokenizer_folder, tokenizer, vocab_size = tokenizer_files
    if IS_TRANSFORMERS_4 and type(tokenizer).__name__ == "PreTrainedTokenizerFast":
        pytest.skip("transformers 4 gives this tokenizer token types, and 5 does not")
    config |= {"id2label": dict(enumerate("abc"[: head[0]])), "problem_type": head[1]}
    config |= {"vocab_size": vocab_size, "pad_token_id": tokenizer.pad_token_id}
    model = randomised(GPT2ForSequenceClassification(tiny_config(**SHAPE, **config)))
    folder = save(model, tokenizer_folder, layout, tmp_path_factory.mktemp("case"))
    scores = pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")(
        text + ending, top_k=None
    )

    prediction = gpt2kit.load_classifier(folder).predict(text + ending)
    assert prediction.probabilities == pytest.approx({s["label"]: s["score"] for s in scores}, abs=1e-4)
    assert prediction.label == scores[0]["label"]
    if head in ((3, "multi_label_classification"), (1, None)):
        assert set(prediction.labels) == {s["label"] for s in scores if s["score"] > 0.5}


def model_with(kind, folder, **config):
    save_tokenizer(kind, folder)
    vocab_size = len(AutoTokenizer.from_pretrained(folder)) - (kind == "end outside")
    tiny_oracle(**SHAPE, vocab_size=vocab_size, **config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "start", "ends"),
    [
        ("pair", "<|endoftext|>", ["<|endoftext|>"]),
        ("start token", "<|startoftext|>", ["<|endoftext|>"]),
        ("added tokens", "<|endoftext|>", ["<end>"]),
        ("wordpiece", "[CLS]", ["[SEP]"]),
        ("end outside", None, []),
    ],
)
def test_a_config_left_at_its_default_gives_way_to_the_tokenizer(tmp_path, kind, start, ends):
    checkpoint = open_checkpoint(model_with(kind, tmp_path / "model"))
    save_checkpoint(checkpoint, tmp_path / "converted")
    for each in (checkpoint, open_checkpoint(tmp_path / "converted")):
        token_id = each.tokenizer.backend.token_to_id
        assert each.bos_id == (token_id(start) if start else NO_TOKEN)
        assert each.eos_ids == tuple(map(token_id, ends))


@pytest.fixture(scope="module")
def gpt2_sized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sized")
    tiny_oracle(n_embd=3, n_layer=1).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "objection"),
    [
        ("config.json", {"eos_token_id": 0}, "eos_token_id of 0"),
        ("generation_config.json", {"bos_token_id": 1}, "bos_token_id of 1"),
        ("config.json", {"tokenizer_class": "T5Tokenizer"}, "tokenizer_class T5Tokenizer"),
        ("tokenizer_config.json", {"add_prefix_space": True}, "setting add_prefix_space"),
        ("special_tokens_map.json", {"eos_token": "</s>"}, "token '</s>'"),
    ],
)
def test_gpt2s_tokenizer_is_not_used_against_the_files(gpt2_sized, tmp_path, name, changes, objection):
    folder = shutil.copytree(gpt2_sized, tmp_path / "model")
    write_json(
        folder / name,
        (json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}) | changes,
    )
    with pytest.raises(gpt2kit.Error, match=f"{objection} is not GPT-2's: pass tokenizer"):
        open_checkpoint(folder).load_tokenizer()
    for name in ("converted", "converted.pth"):
        save_checkpoint(open_checkpoint(folder), tmp_path / name)
        assert not open_checkpoint(tmp_path / name).has_tokenizer


@pytest.mark.parametrize("name", ["tokenizer", "dutch-vocab.json", "sentencepiece.bpe.model"])
def test_gpt2s_tokenizer_is_not_used_beside_one_of_another_name(gpt2_sized, tmp_path, name):
    folder = shutil.copytree(gpt2_sized, tmp_path / "model")
    (folder / name).touch()
    with pytest.raises(gpt2kit.Error, match=f"{name} may be one"):
        open_checkpoint(folder).load_tokenizer()


def test_a_state_dict_follows_the_config_beside_it_if_that_fits(tmp_path):
    model = tiny_oracle(**SHAPE, vocab_size=40, activation_function="relu", scale_attn_weights=False)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    model.config.save_pretrained(tmp_path)
    assert_same_logits(tmp_path / "model.pt", model)
    tiny_config(**SHAPE, vocab_size=41).save_pretrained(tmp_path)
    with pytest.raises(gpt2kit.Error, match="pass n_heads"):
        open_checkpoint(tmp_path / "model.pt")


def test_a_training_checkpoint_names_its_activation(tmp_path):
    model = tiny_oracle(**SHAPE, vocab_size=40, activation_function="relu")
    for name in ("ReLU", "swish"):
        saved = {"model": model.state_dict(), "config": {"n_head": 3, "activation": name}}
        torch.save(saved, tmp_path / f"{name}.pt")
    assert_same_logits(tmp_path / "ReLU.pt", model)
    with pytest.raises(gpt2kit.Error, match="names the activation 'swish'"):
        open_checkpoint(tmp_path / "swish.pt")


@pytest.mark.parametrize(
    ("vocab_size", "is_gpt2s"), [(50257, True), (50304, True), (50260, False), (51200, False)]
)
def test_only_gpt2s_size_gets_its_tokenizer(tmp_path, vocab_size, is_gpt2s):
    tiny_oracle(n_embd=3, n_layer=1, vocab_size=vocab_size).save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.has_tokenizer == is_gpt2s
    assert not is_gpt2s or checkpoint.tokenizer.encode("Fine.") == [34389, 13]


@pytest.mark.parametrize(("vocab_size", "fits"), [(320, True), (384, True), (500, False), (50257, False)])
def test_a_tokenizer_beside_a_lone_file_is_used_only_if_it_fits(tmp_path, vocab_size, fits):
    save_tokenizer("pair", tmp_path)
    torch.save(tiny_oracle(n_embd=3, n_layer=1, vocab_size=vocab_size).state_dict(), tmp_path / "model.pt")
    assert open_checkpoint(tmp_path / "model.pt", n_heads=3).has_tokenizer == fits


def test_the_books_format_keeps_gpt2s_tokenizer_and_no_other(gpt2_sized, tmp_path):
    spaced = AutoTokenizer.from_pretrained("openai-community/gpt2", add_prefix_space=True)
    for tokenizer in (None, spaced):
        save_checkpoint(open_checkpoint(gpt2_sized, tokenizer=tokenizer), tmp_path / "a.pth", overwrite=True)
        assert open_checkpoint(tmp_path / "a.pth").has_tokenizer == (tokenizer is None)


def test_a_model_with_no_tokenizer_generates_from_ids(oracle, saved):
    end = greedy(oracle, [3, 1, 4], 4)[-1]
    write_json(saved / "generation_config.json", {"eos_token_id": end})
    oracle.generation_config.eos_token_id = end
    assert [*gpt2kit.load(saved).generate([3, 1, 4], 8).tokens, end] == greedy(oracle, [3, 1, 4], 8)


def test_a_model_that_the_first_release_trained_reads_no_added_tokens(tmp_path):
    checkpoint = open_checkpoint(model_with("wordpiece", tmp_path / "model"))
    save_checkpoint(checkpoint, tmp_path / "old")
    config = json.loads((tmp_path / "old" / "config.json").read_bytes())
    write_json(
        tmp_path / "old" / "config.json", config | {"gpt2kit": {"format_version": 1, "template": None}}
    )
    save_checkpoint(open_checkpoint(tmp_path / "old"), tmp_path / "again")
    assert checkpoint.tokenizer.encode_prompt("cat") != checkpoint.tokenizer.encode("cat")
    for folder in ("old", "again"):
        assert open_checkpoint(tmp_path / folder).tokenizer.encode_prompt(
            "cat"
        ) == checkpoint.tokenizer.encode("cat")


def test_an_ordinary_end_token_of_the_first_release_stays_ordinary(tmp_path):
    folder = model_with("whole", tmp_path)
    before = open_checkpoint(folder).tokenizer
    [line_end] = before.encode("\n")
    config = json.loads((folder / "config.json").read_bytes())
    ours = {"gpt2kit": {"format_version": 1}, "bos_token_id": line_end, "eos_token_id": line_end}
    write_json(folder / "config.json", config | ours)
    (folder / "generation_config.json").unlink()
    roles = dict.fromkeys(("bos_token", "eos_token", "pad_token"), before.backend.id_to_token(line_end))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", **roles})
    tokenizer = open_checkpoint(folder).tokenizer
    assert (tokenizer.eos_ids, tokenizer.decode([line_end])) == ((line_end,), "\n")


@pytest.mark.parametrize("kind", ["whole", "wordpiece"])
def test_a_live_classifier(tmp_path, kind):
    tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(kind, tmp_path))
    config = GPT2Config(**SHAPE, vocab_size=len(tokenizer), id2label={0: "stars"}, problem_type="regression")
    model = randomised(GPT2ForSequenceClassification(config))
    expected = model(**tokenizer("the cat\n", return_tensors="pt")).logits.item()
    prediction = gpt2kit.load_classifier(model, tokenizer=tokenizer).predict("the cat\n")
    assert prediction.probabilities == pytest.approx({"stars": expected}, abs=1e-4)
    with pytest.raises(gpt2kit.Error, match="heads"):
        gpt2kit.load_classifier(model, tokenizer=tokenizer, n_heads=2)
