import pytest
import torch
from checkpoints.foreign import (
    COURSE_CONFIG,
    CourseModel,
    as_linear_layers,
    assert_same_logits,
    book_model,
    logits,
    randomised,
)
from support import tiny_oracle

import gpt2kit
from gpt2kit.checkpoints import open_checkpoint


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pth"


@pytest.mark.parametrize("qkv_bias", [False, True])
@pytest.mark.parametrize("in_training", [False, True])
def test_the_books_files(path, qkv_bias, in_training):
    book = book_model(qkv_bias=qkv_bias)
    optimiser = torch.optim.AdamW(book.parameters()).state_dict()
    state = book.state_dict()
    torch.save({"optimizer_state_dict": optimiser, "model_state_dict": state} if in_training else state, path)
    assert_same_logits(path, book, n_heads=3)
    assert_same_logits(path.parent, book, n_heads=3)


def test_the_courses_files_whatever_they_are_called(tmp_path):
    course = randomised(CourseModel(COURSE_CONFIG))
    torch.save(course.state_dict(), tmp_path / "weights")
    assert_same_logits(tmp_path / "weights", course, n_heads=3)


def test_the_books_classifier_keeps_its_bias(path):
    book = book_model()
    book.out_head = torch.nn.Linear(12, 2)
    torch.save(book.state_dict(), path)
    assert_same_logits(path, book, n_heads=3)
    book.out_head = torch.nn.Linear(12, 40)
    torch.save(book.state_dict(), path)
    with pytest.raises(gpt2kit.Error, match="bias on its output head"):
        open_checkpoint(path, n_heads=3)


def test_heads_come_from_the_width_or_the_user(path):
    torch.save(book_model(emb_dim=768, n_heads=12, n_layers=1).state_dict(), path)
    assert [open_checkpoint(path, n_heads=asked).config.n_heads for asked in (None, 8)] == [12, 8]
    torch.save(book_model().state_dict(), path)
    with pytest.raises(ValueError, match=r"width of 12 .* pass n_heads"):
        open_checkpoint(path)


def test_the_tokenizer_is_gpt2s_or_the_users(path):
    torch.save(book_model(vocab_size=50257).state_dict(), path)
    assert open_checkpoint(path, n_heads=3).tokenizer.encode("Fine.") == [34389, 13]
    torch.save(book_model().state_dict(), path)
    with pytest.raises(ValueError, match="pass tokenizer"):
        open_checkpoint(path, n_heads=3).load_tokenizer()
    assert open_checkpoint(path, n_heads=3, tokenizer="gpt2").tokenizer.eos_id == 50256


@pytest.mark.parametrize("bias", [False, True])
def test_nanogpt(tmp_path, bias):
    oracle = tiny_oracle(vocab_size=50304, n_embd=12, activation_function="gelu")
    for name, parameter in oracle.named_parameters():
        if name.endswith("bias") and not bias:
            parameter.data.zero_()
    oracle.lm_head.weight.data[50257:] *= 4
    assert logits(oracle, [15496]).argmax() >= 50257  # after "Hello", padding would win
    state = {
        f"_orig_mod.{name}": t for name, t in as_linear_layers(oracle).items() if bias or "bias" not in name
    }
    arguments = {"n_layer": 2, "n_head": 3, "n_embd": 12, "block_size": 64, "bias": bias, "vocab_size": 50304}
    content = {
        "model": state,
        "model_args": arguments,
        "best_val_loss": torch.tensor(3.1),
        "config": {"a": 1},
    }
    torch.save(content, tmp_path / "ckpt.pt")
    assert open_checkpoint(tmp_path).format == "nanoGPT"
    assert_same_logits(tmp_path / "ckpt.pt", oracle)
    assert max(gpt2kit.load(tmp_path, engine="torch").generate("Hello", 8, ignore_eos=True).tokens) < 50257
    with pytest.raises(ValueError, match="has 3 heads, not 4"):
        open_checkpoint(tmp_path, n_heads=4)


@pytest.mark.parametrize("linear", [False, True])
def test_openais_names_either_way_round(oracle, path, linear):
    torch.save(as_linear_layers(oracle) if linear else oracle.state_dict(), path)
    assert_same_logits(path, oracle, n_heads=3)


def test_no_weight_may_be_missing(path):
    state = book_model().state_dict()
    for name in (name for name in state if not name.endswith("mask")):
        torch.save({key: state[key] for key in state if key != name}, path)
        with pytest.raises(gpt2kit.Error, match=f"lacks the weight {name}"):
            open_checkpoint(path, n_heads=3)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_pickle_that_would_run_code_is_refused(path, zipped):
    marker = path.with_name("ran")

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save({"model": Payload()}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(gpt2kit.Error, match="would run code"):
        open_checkpoint(path)
    assert not marker.exists()


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.999])
def test_a_file_cut_short_is_named(path, zipped, share):
    torch.save(book_model().state_dict(), path, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(gpt2kit.Error, match=r"model\.pth is damaged or cut short"):
        open_checkpoint(path, n_heads=3)


@pytest.mark.parametrize(
    ("content", "message"),
    [([1, 2], "holds no model's weights"), ({"fc.weight": torch.ones(2)}, r"not a GPT-2 .*'fc\.weight'")],
)
def test_other_pickles(path, content, message):
    torch.save(content, path)
    with pytest.raises(gpt2kit.Error, match=message):
        open_checkpoint(path)


def test_a_file_that_is_no_model(path):
    torch.save(book_model().state_dict(), path)
    path.with_name("notes.txt").write_text("some notes")
    with pytest.raises(gpt2kit.Error, match=r"notes\.txt is not a safetensors, PyTorch or TensorFlow"):
        open_checkpoint(path.with_name("notes.txt"))


def test_a_folder_of_several_asks_which(path):
    for name in ("a.pth", "b.pth"):
        torch.save({}, path.with_name(name))
    with pytest.raises(gpt2kit.Error, match=r"a\.pth, b\.pth.*give the path of one"):
        open_checkpoint(path.parent)
