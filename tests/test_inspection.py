import io
import itertools
import json

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread
from support import save_tiny_model
from transformers import GPT2LMHeadModel

import gpt2kit

TEXT = "It costs $x^$,\n\n中 🦉"
LONG = " ".join(["internationalization telecommunications WWW"] * 70)
# Matplotlib only warns of a missing glyph or a layout that does not fit.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def model(tiny_folder):
    return gpt2kit.GPTModel.from_pretrained(tiny_folder)


def figures_of(trace):
    return [trace.plot_head(), trace.plot_heads(), trace.plot_heads(-1), trace.plot_lens(), trace.plot_next()]


def check_against_transformers(source, oracle_source, tolerance):
    trace = gpt2kit.inspect(source, TEXT, top=3)
    oracle = GPT2LMHeadModel.from_pretrained(oracle_source, attn_implementation="eager")
    norm, last = oracle.transformer.ln_f, []
    norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    with torch.no_grad():
        output = oracle(torch.tensor([trace.tokens]), output_attentions=True, output_hidden_states=True)
        states = torch.cat([*output.hidden_states[:-1], last[0]])
        lens = oracle.lm_head(norm(states)).softmax(-1).max(-1)
    np.testing.assert_allclose(trace.attention, torch.cat(output.attentions), atol=1e-5)
    np.testing.assert_allclose(trace.hidden_states, states, atol=tolerance, rtol=1e-5)
    np.testing.assert_array_equal(trace.lens.tokens, lens.indices)
    np.testing.assert_allclose(trace.lens.probabilities, lens.values, rtol=1e-3)
    best = output.logits[0, -1].softmax(-1).topk(3)
    assert [candidate.token for candidate in trace.next_tokens] == best.indices.tolist()
    assert [candidate.probability for candidate in trace.next_tokens] == pytest.approx(best.values, rel=1e-3)


def test_a_trace_equals_transformers(tiny_folder):
    check_against_transformers(tiny_folder, tiny_folder, 1e-5)


@pytest.mark.weights
def test_gpt2_s_trace_equals_transformers():
    check_against_transformers("124M", "openai-community/gpt2", 5e-4)


def test_a_model_in_training_is_read_without_dropout_and_left_as_it_was(model):
    expected = gpt2kit.inspect(model, TEXT)
    model.train().trf_blocks[0].eval()
    before = [(part.training, set(vars(part))) for part in model.modules()]
    np.testing.assert_array_equal(gpt2kit.inspect(model, TEXT).hidden_states, expected.hidden_states)
    assert [(part.training, set(vars(part))) for part in model.modules()] == before


def test_a_replaced_attention_step_runs_and_stays(model):
    before = gpt2kit.inspect(model, TEXT).hidden_states
    model.trf_blocks[1].att.attend = silenced = lambda queries, keys, values: 0 * values
    after = gpt2kit.inspect(model, TEXT).hidden_states
    assert [np.array_equal(*states) for states in zip(before, after, strict=True)] == [True, True, False]
    assert model.trf_blocks[1].att.attend is silenced


def test_a_classifier_predicts_labels(model):
    model.out_head = torch.nn.Linear(model.config.emb_dim, 2, bias=False)
    trace = gpt2kit.inspect(model, TEXT)
    expected = model(torch.tensor([trace.tokens]))[0, -1].softmax(-1).tolist()
    found = [candidate.probability for candidate in sorted(trace.next_tokens)]
    assert found == pytest.approx(expected, abs=1e-5)
    assert "label" in trace.plot_next().get_suptitle()


def test_padding_ids_are_never_predicted(tmp_path):
    trace = gpt2kit.inspect(save_tiny_model(tmp_path, vocab_size=80_000), TEXT)
    assert max(trace.lens.tokens.max(), *(candidate.token for candidate in trace.next_tokens)) < 50257


def test_labels_are_readable_and_drawn_as_text(model):
    trace = gpt2kit.inspect(model, TEXT)
    assert "".join(trace.labels) == r"It␣costs␣$x^$,\n\n中␣\xf0\x9f\xa6\x89"
    for figure in figures_of(trace):
        assert isinstance(figure, Figure)
        assert imread(io.BytesIO(figure._repr_png_())).std() > 0.05
    axes = trace.plot_head(1, 2).axes[0]
    assert "\\u4e2d" in [label.get_text() for label in axes.get_yticklabels()]
    np.testing.assert_allclose(axes.images[0].get_array().filled(0), trace.attention[1, 2])


def test_a_long_text_s_labels_do_not_overlap(tmp_path):
    trace = gpt2kit.inspect(save_tiny_model(tmp_path, n_positions=512), LONG)
    for figure in figures_of(trace):
        figure.draw_without_rendering()
        for axes in figure.axes:
            for labels in (axes.get_xticklabels(), axes.get_yticklabels()):
                boxes = [label.get_window_extent() for label in labels]
                assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
    figure = trace.plot_head(start=100)
    assert f"tokens 100 to 139 of {len(trace.tokens)}" in figure.get_suptitle()
    np.testing.assert_allclose(figure.axes[0].images[0].get_array().sum(axis=1), 1, atol=1e-5)


def test_bad_arguments(model):
    for arguments, message in [
        ((model, ""), "empty"),
        ((model, "a" + " a" * 64), "65 tokens and the model's window holds 64"),
        ((model, None), "must be a string"),
        ((7, TEXT), "GPTModel or a source"),
    ]:
        with pytest.raises(gpt2kit.Error, match=message):
            gpt2kit.inspect(*arguments)
    with pytest.raises(gpt2kit.Error, match="layer must be a whole number from -2 to 1"):
        gpt2kit.inspect(model, TEXT).plot_head(layer=2)


def test_the_command_writes_pictures_and_overwrites_none(cli, tiny_folder, tmp_path):
    command = ("inspect", "Hello", "-m", tiny_folder, "--out", tmp_path / "out")
    assert cli(*command, "--head", 3)[0] == 1
    assert not (tmp_path / "out").exists()
    status, out, _ = cli(*command, "--json", "--top", 2)
    result = json.loads(out)
    assert (status, result["tokens"], len(result["next_tokens"])) == (0, [15496], 2)
    assert sorted(result["files"]) == sorted(map(str, (tmp_path / "out").iterdir()))
    assert [imread(file).ndim for file in result["files"]] == [3] * 5
    status, _, err = cli(*command)
    assert status == 1
    assert "--overwrite" in err
