"""A result belongs to the input and the settings that made it, and one screen never changes another."""

import re
import shutil

import pytest

import gpt2kit
from gpt2kit.server import Limits

from .page import PROMPT, SAMPLING, expect


def test_work_outlasts_a_reload_and_going_back(visit, served):
    page = visit(served)
    earlier, text = page.generate(3, "One"), page.generate(4, "Two")
    page.set(prompt="A draft")
    page.reload()
    page.goto(f"{served.url}/health")
    page.go_back()
    expect(page.locator("#output")).to_have_text(text)
    expect(page.locator("#prompt")).to_have_value("A draft")
    assert page.press("Undo") == earlier


def test_where_storage_is_short_the_oldest_steps_of_undo_go_first(visit, served):
    page = visit(served)
    texts = [page.generate(10, prompt) for prompt in ("One", "Two", "Three")]
    # Leave room for a little less than all of it.
    page.evaluate("""() => {
        document.dispatchEvent(new Event("visibilitychange"));
        const needed = Object.values(sessionStorage)[0].length;
        sessionStorage.clear();
        sessionStorage.room = "x".repeat(0.9 * needed);
        for (let size = 2 ** 23; size >= 1; size /= 2) {
            try { sessionStorage[`filler${size}`] = "x".repeat(size); } catch {}
        }
        delete sessionStorage.room;
    }""")
    page.reload()
    assert [page.shown(), page.press("Undo")] == [texts[2], texts[1]]
    expect(page.button("Undo")).to_be_disabled()


def test_continue_gives_one_unbroken_run_and_a_double_click_counts_once(visit, served, lm):
    page = visit(served)
    against_repetition = {"frequency_penalty": 2, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    page.generate(1, **against_repetition)
    text = page.press(*["Continue"] * 4)
    assert text == PROMPT + lm.generate(PROMPT, 5, **SAMPLING, **against_repetition).text
    page.button("Generate").dblclick(delay=100)
    page.finished()
    assert page.press("Undo") == text


def test_undo_keeps_typing_and_an_edited_prompt_does_not_continue_the_old_text(visit, served, lm):
    page = visit(served)
    one, _ = page.generate(2, "One"), page.generate(2, "Two")
    assert (page.press("Undo"), page.input_value("#prompt")) == (one, "One")
    page.press("Redo")
    page.set(prompt="Still typing")
    assert (page.press("Undo"), page.input_value("#prompt")) == (one, "Still typing")

    expect(page.button("Continue")).to_be_disabled()
    page.tokens.last.click()
    expect(page.locator(".rank").first).to_be_disabled()
    assert page.press("Restore it", "Continue") == "One" + lm.generate("One", 4, **SAMPLING).text
    assert page.input_value("#prompt") == "One"


def test_reuse_gives_the_text_that_is_shown_or_is_not_offered(visit, served, lm):
    page = visit(served)
    page.generate(3, seed="", temperature=1.5)
    text = page.press("Continue")
    seed = int(page.inner_text("#seed").split()[1])
    assert text == PROMPT + lm.generate(PROMPT, 6, **SAMPLING | {"seed": seed, "temperature": 1.5}).text
    page.set(temperature=0.2, top_p=0.5)
    assert page.press("Reuse", "Generate") == text

    page.set(seed=seed + 1)
    page.press("Continue")
    expect(page.button("Reuse")).to_be_hidden()
    page.press("Undo")
    expect(page.button("Reuse")).to_be_visible()
    page.tokens.last.click()
    page.locator(".rank:not(.chosen)").first.click()
    page.finished()
    expect(page.button("Reuse")).to_be_hidden()


def test_a_prompt_token_picked_in_inside_has_alternatives_to_choose(visit, served, lm):
    page = visit(served)
    page.generate(2)
    page.press("Inside")
    page.tokens.nth(2).click()
    expect(page.locator("#inside")).to_be_visible()
    page.press("Alternatives")
    page.locator(".rank").first.click()
    assert page.finished().startswith("Every effort" + lm.generate("Every effort", 1).text)


def test_score_leaves_out_the_template_and_changes_no_later_reply(visit, serve, instruction_model):
    page = visit(serve(instruction_model))
    page.set(prompt=PROMPT, max_tokens=5, seed=1)
    assert page.press("Score") == page.copied() == PROMPT
    figure = re.search(r"perplexity ([\d,.]+)", page.inner_text("#perplexity"))[1]
    assert float(figure.replace(",", "")) == pytest.approx(
        instruction_model.score(PROMPT).perplexity, rel=1e-4
    )

    answer = instruction_model.generate("Add", 5, input="2, 3", **SAMPLING).text
    assert page.generate(5, "Add", input="2, 3") == page.copied() == answer
    assert page.generate(5, "Sing", input="") != answer
    assert page.press("Undo") == answer
    assert (page.input_value("#prompt"), page.input_value("#input")) == ("Add", "2, 3")

    page.press("Chat")
    expect(page.button("Copy")).to_be_disabled()
    messages = []
    for said in ("<b>Hi</b>", "More"):
        messages.append({"role": "user", "content": said})
        reply = instruction_model.chat(messages, 5, **SAMPLING).text.lstrip()
        assert page.say(said) == reply
        assert page.locator("#conversation p").all_text_contents() == [each["content"] for each in messages]
        messages.append({"role": "assistant", "content": reply})
    expect(page.note).to_contain_text("The reply was cut short", use_inner_text=True)
    page.assert_accessible()
    assert (
        page.press("Continue").lstrip() == instruction_model.chat(messages[:3], 10, **SAMPLING).text.lstrip()
    )
    assert page.press("Undo", "Undo").lstrip() == messages[1]["content"]
    assert page.input_value("#message") == "More"
    page.get_by_label("Show the template").check()
    assert page.shown().startswith("Q: <b>Hi</b>\nA:")


def test_enter_during_a_reply_does_not_end_it(visit, serve, instruction_model):
    page = visit(serve(instruction_model, limits=Limits(max_tokens=10**9, max_logprobs=10**12)))
    page.press("Chat")
    page.set(max_tokens=10**9, seed=1, message="Hi")
    page.keyboard.press("Enter")
    expect(page.locator("#message")).to_be_empty()
    for typed in ("", "Next"):
        page.keyboard.type(typed + "\n")
        expect(page.tokens.nth(page.tokens.count() + 5)).to_be_attached()
    page.keyboard.press("Escape")
    expect(page.status).to_have_text("Stopped.")
    assert (page.locator("#conversation p").all_text_contents(), page.input_value("#message")) == (
        ["Hi"],
        "Next",
    )


def test_a_setting_is_read_as_it_was_meant_or_refused(visit, served, lm):
    page = visit(served)
    text = page.generate(5, top_p="0,1", temperature=" 1,5 ")
    assert text == PROMPT + lm.generate(PROMPT, 5, **SAMPLING | {"top_p": 0.1, "temperature": 1.5}).text
    for name, typed, message in [
        ("max_tokens", "1,000", "Tokens must be a whole number from 1 to 4096."),
        ("max_tokens", "5000", "Tokens must be a whole number from 1 to 4096."),
        ("top_p", "0,1,", "Top-p must be a number from 0 to 1."),
        ("temperature", "", "Temperature must be a number from 0 to 2."),
    ]:
        page.set(**{name: typed})
        page.keyboard.press("Enter")
        expect(page.alert).to_have_text(message)
        assert page.shown() == text
        page.set(**{name: 1})
        expect(page.alert).to_be_hidden()


def test_a_label_stands_only_under_the_text_that_got_it(visit, serve, classifier_folder):
    classifier = gpt2kit.load_classifier(classifier_folder, engine="numba", threads=1)
    page, expected = visit(serve(classifier)), classifier.predict("You won")
    page.set(prompt="You won")
    page.press("Classify")
    ranked = sorted(expected.probabilities, key=expected.probabilities.get, reverse=True)
    expect(page.locator(".rank .name")).to_have_text(ranked)
    expect(page.locator(".chosen .name")).to_have_text(expected.label)
    expect(page.locator("#labels-note p:visible")).to_be_hidden()

    page.set(prompt="word " * 100)
    for _ in range(2):
        expect(page.button("Classify")).to_be_enabled()
        assert page.locator(".rank").count() == 0
        page.reload()
    page.press("Classify")
    expect(page.locator("#labels-note p:visible")).to_contain_text("only its start was read")
    page.assert_accessible()


def test_a_multi_label_classifier_marks_every_label_that_applies(visit, serve, tiny_folder, tmp_path):
    import torch
    from transformers import GPT2ForSequenceClassification

    labels = dict(enumerate("abcdefgh"))
    torch.manual_seed(0)
    oracle = GPT2ForSequenceClassification.from_pretrained(
        tiny_folder, id2label=labels, problem_type="multi_label_classification"
    )
    oracle.save_pretrained(tmp_path)
    shutil.copy(tiny_folder / "tokenizer.json", tmp_path)
    chances = oracle(torch.tensor([[1639, 1839]])).logits[0].sigmoid().tolist()  # "You won"
    expected = sorted((-chance, labels[index]) for index, chance in enumerate(chances) if chance > 0.5)
    assert 1 < len(expected) < len(labels)

    page = visit(serve(gpt2kit.load_classifier(tmp_path, engine="numba", threads=1)))
    page.set(prompt="You won")
    page.press("Classify")
    expect(page.locator(".chosen .name")).to_have_text([label for _, label in expected])
    expect(page.locator(".chosen .share")).to_have_text([f"{-chance:.1%}" for chance, _ in expected])
    expect(page.locator("#labels-note p:visible")).to_contain_text("need not add up")
