import io
import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread
from support import save_tiny_model
from torch.nn import functional as F
from transformers import GPT2LMHeadModel

import gpt2kit
from gpt2kit.inspection import inspect_last

TEXT = "It costs $x^$,\n\n中 🦉"
LONG = " ".join(["internationalization telecommunications WWW"] * 70)
# Matplotlib only warns of a missing glyph or a layout that does not fit.
# Matplotlib 3.8 calls pyparsing by its old names, and the warning of that is a UserWarning too.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture
def model(tiny_folder):
    return gpt2kit.GPTModel.from_pretrained(tiny_folder)


def figures_of(trace):
    attention = [trace.plot_head(), trace.plot_heads(), trace.plot_heads(-1)]
    return [*attention, trace.plot_lens(), trace.plot_next(), trace.plot_followed()]


def check_against_transformers(source, oracle_source, tolerance):
    trace = gpt2kit.inspect(source, TEXT, top=3, follow=[" the", 13])
    oracle = GPT2LMHeadModel.from_pretrained(oracle_source, attn_implementation="eager")
    norm, last = oracle.transformer.ln_f, []
    norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    heads, activations = [], []
    for block in oracle.transformer.h:
        block.attn.c_proj.register_forward_pre_hook(lambda _, inputs: heads.append(inputs[0]))
        block.mlp.act.register_forward_hook(lambda _, __, output: activations.append(output))
    with torch.no_grad():
        output = oracle(torch.tensor([trace.tokens]), output_attentions=True, output_hidden_states=True)
        states = torch.cat([*output.hidden_states[:-1], last[0]])
        probabilities = oracle.lm_head(norm(states)).softmax(-1)
    lens = probabilities.max(-1)
    np.testing.assert_allclose(trace.attention, torch.cat(output.attentions), atol=1e-5)
    np.testing.assert_allclose(trace.hidden_states, states, atol=tolerance, rtol=1e-5)
    np.testing.assert_array_equal(trace.lens.tokens, lens.indices)
    np.testing.assert_allclose(trace.lens.probabilities, lens.values, rtol=1e-3)
    np.testing.assert_allclose(trace.logits, output.logits[0], atol=tolerance, rtol=1e-5)
    np.testing.assert_allclose(trace.mlp_activations, torch.cat(activations), atol=tolerance)
    joined = np.concatenate(trace.head_outputs.swapaxes(0, 1), axis=-1)
    np.testing.assert_allclose(joined, torch.cat(heads), atol=tolerance)
    for token, followed in zip([262, 13], trace.followed, strict=True):
        np.testing.assert_allclose(followed.probabilities, probabilities[..., token], rtol=1e-3, atol=1e-20)
        ranks = (probabilities[-1] >= probabilities[-1, :, token, None]).sum(-1)
        np.testing.assert_allclose(followed.ranks[-1], ranks, atol=2)  # near ties may fall either way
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
    before = [
        (part.training, len(part._forward_hooks), len(part._forward_pre_hooks)) for part in model.modules()
    ]
    np.testing.assert_array_equal(gpt2kit.inspect(model, TEXT).hidden_states, expected.hidden_states)
    assert [
        (part.training, len(part._forward_hooks), len(part._forward_pre_hooks)) for part in model.modules()
    ] == before


def test_a_replaced_attention_step_runs_and_stays(model):
    before = gpt2kit.inspect(model, TEXT).hidden_states
    model.trf_blocks[1].att.attend = silenced = lambda queries, keys, values: 0 * values
    after = gpt2kit.inspect(model, TEXT).hidden_states
    assert [np.array_equal(*states) for states in zip(before, after, strict=True)] == [True, True, False]
    assert model.trf_blocks[1].att.attend is silenced


def test_the_attention_shown_is_that_of_a_replaced_step(model):
    def unscaled(queries, keys, values):
        return F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=1) + 3

    tokens, attention = list(range(40)), model.trf_blocks[0].att
    attention.attend = unscaled
    found = gpt2kit.inspect(model, tokens).attention[0]
    del attention.attend
    for parameter in attention.W_query.parameters():
        parameter.data *= attention.head_dim**0.5
    np.testing.assert_allclose(found, gpt2kit.inspect(model, tokens).attention[0], atol=1e-5)


def test_hooks_anywhere_are_run(model):
    plain = gpt2kit.inspect(model, TEXT)
    model.trf_blocks.register_forward_hook(lambda _, __, x: x.flip(-1))
    model.trf_blocks[1].att.out_proj.register_forward_pre_hook(lambda _, x: 0 * x[0])
    expected = model(torch.tensor([plain.tokens]))[0].detach()
    for source in (model, gpt2kit.load(model, engine="torch")):
        trace = gpt2kit.inspect(source, TEXT)
        np.testing.assert_allclose(trace.logits, expected, atol=1e-5)
        assert trace.head_outputs[0].any() and not trace.head_outputs[1].any()


def test_token_ids_need_no_tokenizer(model):
    text = gpt2kit.inspect(model, TEXT)
    for ids in (text.tokens, np.array(text.tokens, np.uint16), torch.tensor([text.tokens])):
        np.testing.assert_array_equal(gpt2kit.inspect(model, ids).logits, text.logits)
    trace = gpt2kit.inspect(gpt2kit.GPTModel(gpt2kit.GPTConfig(9, 4, 8, 2, 1)), [1, 2, 3, 4, 5], max_tokens=2)
    assert (trace.labels, len(trace.next_tokens)) == (["[1]", "[2]"], 9)


@pytest.mark.parametrize("count", [1, 3, 99])
def test_the_last_positions_alone(model, count):
    trace = gpt2kit.inspect(model, TEXT)
    last = inspect_last(model, trace.tokens, count)
    np.testing.assert_allclose(last.attention, trace.attention[:, :, -count:], atol=1e-6)
    np.testing.assert_array_equal(last.lens_tokens, trace.lens.tokens[:, -count:])
    np.testing.assert_allclose(last.lens_probabilities, trace.lens.probabilities[:, -count:], rtol=1e-4)


def test_a_notebook_shows_the_text_as_text(model):
    trace = gpt2kit.inspect(model, "<b>&", follow="<")
    page = ElementTree.fromstring(f"<div>{trace._repr_html_()}</div>")
    assert " ".join(trace.labels) in [paragraph.text for paragraph in page.iter("p")]
    assert trace.next_tokens[0].label in [cell.text for cell in page.iter("td")]
    assert "<" in [cell.text for cell in page.iter("th")]


def test_a_classifier_predicts_labels(model):
    model.out_head = torch.nn.Linear(model.config.emb_dim, 2, bias=False)
    trace = gpt2kit.inspect(model, TEXT, pad_to=0)
    expected = model(torch.tensor([trace.tokens]))[0, -1].softmax(-1).tolist()
    found = [candidate.probability for candidate in sorted(trace.next_tokens)]
    assert found == pytest.approx(expected, abs=1e-5)
    assert "label" in trace.plot_next().get_suptitle()
    [followed] = gpt2kit.inspect(model, TEXT, follow="LABEL_1", pad_to=0).followed
    assert followed.probabilities[-1, -1] == pytest.approx(expected[1], abs=1e-5)
    assert followed.ranks[-1, -1] == 1 + (expected[0] > expected[1])


def test_a_one_output_model_has_the_score_that_classify_gives(model):
    model.out_head = torch.nn.Linear(model.config.emb_dim, 1, bias=False)
    expected = gpt2kit.load_classifier(model, pad_to=0).predict(TEXT).probabilities["LABEL_0"]
    assert gpt2kit.inspect(model, TEXT, pad_to=0).next_tokens[0].probability == pytest.approx(
        expected, abs=1e-5
    )
    assert expected < 0.999


def test_padding_ids_are_never_predicted(tmp_path):
    trace = gpt2kit.inspect(save_tiny_model(tmp_path, vocab_size=80_000), TEXT)
    assert max(trace.lens.tokens.max(), *(candidate.token for candidate in trace.next_tokens)) < 50257


def test_labels_are_readable_and_drawn_as_text(model):
    trace = gpt2kit.inspect(model, TEXT, follow=["$", "_"])
    assert "".join(trace.labels) == r"It␣costs␣$x^$,\n\n中␣\xf0\x9f\xa6\x89"
    for figure in figures_of(trace):
        assert isinstance(figure, Figure)
        assert imread(io.BytesIO(figure._repr_png_())).std() > 0.05
    axes = trace.plot_head(1, 2).axes[0]
    assert "\\u4e2d" in [label.get_text() for label in axes.get_yticklabels()]
    np.testing.assert_allclose(axes.images[0].get_array().filled(0), trace.attention[1, 2])


def test_a_long_text_s_labels_do_not_overlap(tmp_path):
    trace = gpt2kit.inspect(save_tiny_model(tmp_path, n_positions=512), LONG, follow=13)
    for figure in figures_of(trace):
        figure.draw_without_rendering()
        for axes in figure.axes:
            for labels in (axes.get_xticklabels(), axes.get_yticklabels()):
                boxes = [label.get_window_extent() for label in labels]
                assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
    figure = trace.plot_head(start=100)
    assert f"tokens 100 to 139 of {len(trace.tokens)}" in figure.get_suptitle()
    np.testing.assert_allclose(figure.axes[0].images[0].get_array().sum(axis=1), 1, atol=1e-5)


def test_tokens_to_follow_may_be_tensors(model):
    for follow, tokens in [(torch.tensor(13), [13]), (torch.tensor([13, 5]), [13, 5])]:
        assert [one.token for one in gpt2kit.inspect(model, TEXT, follow=follow).followed] == tokens


def test_bad_arguments(model):
    with pytest.raises(gpt2kit.Error, match="has 3 heads, not 4"):
        gpt2kit.inspect(model, TEXT, n_heads=model.config.n_heads + 1)
    for arguments, message in [
        ((model, ""), "empty"),
        ((model, "a" + " a" * 64), "65 tokens and the model's window holds 64"),
        ((model, None), "must be a string"),
        ((model, [50257]), "50257"),
        ((7, TEXT), "GPTModel or a source"),
    ]:
        with pytest.raises(gpt2kit.Error, match=message):
            gpt2kit.inspect(*arguments)
    with pytest.raises(gpt2kit.Error, match="is 2 tokens"):
        gpt2kit.inspect(model, TEXT, follow="Hello there")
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


def test_the_command_reads_files_of_text_and_of_ids(cli, tiny_folder, tmp_path):
    def tokens(*arguments):
        status, out, err = cli("inspect", *arguments, "-m", tiny_folder, "--json")
        return json.loads(out)["tokens"] if status == 0 else err

    (tmp_path / "text.txt").write_bytes("Café\n".encode("cp1252"))
    assert "--encoding" in tokens("--file", tmp_path / "text.txt")
    assert tokens("--file", tmp_path / "text.txt", "--encoding", "cp1252") == tokens("Café")
    np.arange(100, dtype=np.uint16).tofile(tmp_path / "ids.bin")
    assert "--max-tokens" in tokens("--file", tmp_path / "ids.bin")
    assert tokens(tmp_path / "ids.bin", "--max-tokens", 3) == [0, 1, 2]
    assert "--layer must be a whole number from -2 to 1" in tokens("Hello", "--layer", 2)
    assert "either a text or --file" in tokens()
    assert "rank" in cli("inspect", "Hello", "-m", tiny_folder, "--follow", " there")[1]
