"""The page, in real Chromium: the one on PATH, or the one that GPT2KIT_CHROMIUM names."""

import math
import os
import re
import shutil

import pytest
import torch
from support import save_tiny_model, tiny_oracle

import gpt2kit
from gpt2kit.server import Access, Limits

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

PROMPT = "Every effort moves you"
SAMPLING = {"temperature": 0.8, "top_k": 50, "seed": 1}  # the page's defaults, and a seed


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("GPT2KIT_CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, filter(None, names))), None)):
        pytest.skip("no Chromium on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses to start as root
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
        "--disable-gpu",
    ]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=quiet, chromium_sandbox=not is_root)


@pytest.fixture
def visit(browser):
    """Opens a server's page. Afterwards, no script has failed and no request has gone elsewhere."""
    pages, faults = [], []

    def visit(server, **settings):
        pages.append(page := browser.new_page(**settings))
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)
        return page

    yield visit
    for page in pages:
        page.close()
    assert not faults


def start(page, count, prompt=PROMPT):
    expect(page.locator("#generate")).to_be_enabled()
    page.evaluate("document.getElementById('sampling').open = true")
    page.get_by_label("Tokens").fill(str(count))
    page.get_by_label("Seed").fill("1")
    page.locator("#prompt").fill(prompt)
    page.keyboard.press("Control+Enter")


def finished(page):
    expect(page.get_by_role("status")).to_contain_text(re.compile(r"tokens? in"))
    return page.locator("#output").text_content()


def test_generate_pick_an_alternative_and_undo_by_keyboard_alone(visit, served, lm):
    page, first = visit(served), lm.generate(PROMPT, 10, logprobs=8, **SAMPLING)
    start(page, 10)
    assert finished(page) == PROMPT + first.text
    tokens = page.locator(".token")
    shares = tokens.evaluate_all("spans => spans.map(span => parseFloat(span.title))")
    assert shares == pytest.approx([100 * math.exp(entry.logprob) for entry in first.logprobs], abs=0.051)

    for _ in range(20):
        if not page.locator(".token:focus").count():
            page.keyboard.press("Tab")
    for key in ("End", "Home", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    expect(tokens.nth(2)).to_be_focused()
    likeliest = [token for token, _ in first.logprobs[2].top]
    names = [lm.tokenizer.decode([token]).replace(" ", "␣") for token in likeliest]
    assert page.locator(".rank .name").all_text_contents()[:8] == names

    for key in ("Enter", "Escape", "Enter", "ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    branch = [*lm.tokenizer.encode(PROMPT), *first.tokens[:2], likeliest[1]]
    assert finished(page) == lm.tokenizer.decode(branch) + lm.generate(branch, 10, **SAMPLING).text
    expect(tokens.nth(2)).to_be_focused()

    page.keyboard.press("Shift+Tab")
    expect(page.get_by_role("button", name="Undo")).to_be_focused()
    page.keyboard.press("Enter")
    assert page.locator("#output").text_content() == PROMPT + first.text
    page.get_by_role("button", name="Continue").press("Enter")
    expect(tokens).to_have_count(20)


def test_tokens_show_while_they_are_made_and_stop_frees_the_server(visit, serve, reciter):
    server = serve(reciter[0], limits=Limits(max_tokens=10**9, max_logprobs=10**12))
    page = visit(server)
    start(page, 10**9, "a")
    expect(page.locator(".token").nth(3)).to_be_visible()
    server.wait_for_queue(1)
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    server.wait_for_queue(0)


MARKUP = '<img src=x onerror="document.title=1">🦉\n<b>1 2</b>'


@pytest.fixture(scope="module")
def reciter(tmp_path_factory, lm):
    """A model that says MARKUP after any one token, and how many tokens that takes."""
    folder, tokens = save_tiny_model(tmp_path_factory.mktemp("reciter")), lm.tokenizer.encode(MARKUP)
    oracle = tiny_oracle(tie_word_embeddings=False)
    with torch.no_grad():
        for name, parameter in oracle.named_parameters():
            parameter.fill_(".ln_" in name and name.endswith("weight"))
        for place, token in enumerate(tokens):
            oracle.transformer.wpe.weight[place, place] = 1
            oracle.lm_head.weight[token, place] = 1.6 if place == 0 else 4  # all but the first are certain
    oracle.save_pretrained(folder)
    return gpt2kit.load(folder, engine="numba", threads=1), len(tokens)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_on_a_phone_markup_stays_text_and_colour_follows_probability(visit, serve, reciter, scheme):
    model, count = reciter
    page = visit(serve(model), viewport={"width": 320, "height": 640}, color_scheme=scheme, has_touch=True)
    start(page, count, "<")
    assert finished(page) == "<" + MARKUP
    page.locator(".token").first.tap()
    expect(page.locator(".rank").first).to_be_in_viewport()
    assert page.locator("img, b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

    def colour(selector, name):
        return page.locator(selector).evaluate(f"element => getComputedStyle(element).{name}")

    shades = [colour(f".token:nth-child({place})", "backgroundColor") for place in (1, 2, 3)]
    assert shades[0] != shades[1] == shades[2]
    paper, ink = (int(re.search(r"\d+", colour("body", name))[0]) for name in ("backgroundColor", "color"))
    assert (paper > 200 > 50 > ink) if scheme == "light" else (ink > 200 > 50 > paper)


def test_a_key_is_asked_for_and_a_refusal_is_shown(visit, serve, instruction_model):
    page = visit(serve(instruction_model, access=Access("secret")))
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That is not this server's key.")
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    page.get_by_label("Input").fill("2, 3")
    start(page, 5, "Add")
    assert finished(page) == instruction_model.generate("Add", 5, input="2, 3", **SAMPLING).text
    start(page, 5, "word " * 100)
    expect(page.get_by_role("alert")).to_contain_text("the model's window is 64")


def test_a_classifiers_page_shows_its_labels(visit, serve, classifier_folder):
    classifier = gpt2kit.load_classifier(classifier_folder, engine="numba", threads=1)
    page, expected = visit(serve(classifier)), classifier.predict("You won")
    page.get_by_role("textbox", name="Text").fill("You won")
    page.get_by_role("button", name="Classify").click()
    ranked = sorted(expected.probabilities, key=expected.probabilities.get, reverse=True)
    expect(page.locator(".rank .name")).to_have_text(ranked)
    expect(page.locator(".chosen .name")).to_have_text(expected.label)
