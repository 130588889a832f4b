"""The page, in real Chromium (on PATH, or named by GPT2KIT_CHROMIUM), and its main path in Firefox."""

import dataclasses
import math
import os
import re
import shutil
import socket

import pytest
import torch
from support import save_tiny_model, tiny_oracle

import gpt2kit
from gpt2kit.server import Access, Limits

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

PROMPT = "Every effort moves you"
END = 50256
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


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def fill(page, **settings):
    expect(page.locator("#generate")).to_be_enabled()
    page.evaluate("document.getElementById('sampling').open = true")
    for name, value in settings.items():
        page.locator(f"[name={name}]").fill(str(value))


def start(page, count, prompt=PROMPT, seed=1, **settings):
    fill(page, max_tokens=count, seed=seed, **settings, prompt=prompt)
    page.keyboard.press("Control+Enter")


def shown(page):
    return page.locator("#output").text_content()


def finished(page):
    expect(page.get_by_role("status")).to_contain_text(re.compile(r"tokens? in"))
    return shown(page)


def assert_accessible(page):
    results = pytest.importorskip("axe_playwright_python.sync_playwright").Axe().run(page)
    assert results.violations_count == 0, results.generate_report()


def test_generate_pick_an_alternative_and_undo_by_keyboard_alone(visit, served, lm):
    page, first = visit(served), lm.generate(PROMPT, 10, logprobs=8, **SAMPLING)
    start(page, 10)
    assert finished(page) == PROMPT + first.text
    tokens = page.locator(".token")
    shares = tokens.evaluate_all("spans => spans.map(span => parseFloat(span.title))")
    assert shares == pytest.approx([100 * math.exp(entry.logprob) for entry in first.logprobs], abs=0.051)

    page.locator("#copy").focus()
    for key in ("Tab", "End", "Home", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    expect(tokens.nth(2)).to_be_focused()
    likeliest = [token for token, _ in first.logprobs[2].top]
    names = [lm.tokenizer.decode([token]).replace(" ", "␣") for token in likeliest]
    assert page.locator(".rank .name").all_text_contents()[:8] == names

    for key in ("Enter", "Escape", "Enter", "ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    branch = [*lm.tokenizer.encode(PROMPT), *first.tokens[:2], likeliest[1]]
    rest = lm.generate(branch, 10, already_generated=3, **SAMPLING)
    assert finished(page) == lm.tokenizer.decode(branch) + rest.text
    expect(tokens.nth(2)).to_be_focused()

    # When Undo runs out the focus stays on it, so one Enter too many does nothing.
    for _ in range(2):
        button(page, "Undo").press("Enter")
    expect(button(page, "Undo")).to_be_focused()
    assert shown(page) == PROMPT + first.text
    button(page, "Redo").press("Enter")
    expect(tokens).to_have_count(13)


def test_work_outlasts_a_reload_and_going_back_and_a_random_seed_can_be_reused(visit, served, lm):
    page = visit(served)
    start(page, 3, "One")
    earlier = finished(page)
    start(page, 4, "Two", seed="", temperature=1.5)
    text = finished(page)
    seed = int(page.locator("#seed-value").text_content().split()[1])
    assert text == "Two" + lm.generate("Two", 4, **SAMPLING | {"seed": seed, "temperature": 1.5}).text

    page.locator("#prompt").fill("A draft")
    page.reload()
    page.goto(f"{served.url}/health")
    page.go_back()
    expect(page.locator("#output")).to_have_text(text)
    expect(page.locator("#prompt")).to_have_value("A draft")
    button(page, "Reuse").click()
    expect(page.locator("#digest")).to_have_text(f"tokens 4 · temperature 1.5 · top-k 50 · seed {seed}")
    button(page, "Undo").click()
    assert shown(page) == earlier


def test_continue_gives_one_unbroken_run_and_a_double_click_counts_once(visit, served, lm):
    page = visit(served)
    against_repetition = {"frequency_penalty": 2, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    start(page, 1, **against_repetition)
    for count in range(1, 5):
        expect(page.locator(".token")).to_have_count(count)
        button(page, "Continue").press("Enter")
    assert finished(page) == PROMPT + lm.generate(PROMPT, 5, **SAMPLING, **against_repetition).text

    button(page, "Generate").dblclick(delay=100)
    finished(page)
    button(page, "Undo").click()
    expect(page.locator(".token")).to_have_count(5)


def test_a_refusal_leaves_the_text_and_uses_the_pages_words(visit, served):
    page = visit(served)
    start(page, 3)
    text = finished(page)
    for count, prompt, message in [
        (5000, "a", "Tokens must be a whole number from 1 to 4,096."),
        (3, "word " * 100, "That is more than the model's window holds. Shorten it."),
    ]:
        start(page, count, prompt)
        expect(page.get_by_role("alert")).to_have_text(message)
        assert shown(page) == text
        expect(button(page, "Undo")).to_be_disabled()


def test_a_stream_is_followed_can_be_stopped_and_outlasts_its_server(visit, serve, lm, classifier_folder):
    server = serve(lm, name="tiny", limits=Limits(max_tokens=10**9, max_logprobs=10**12))
    page = visit(server, viewport={"width": 390, "height": 500})
    start(page, 10**9)
    expect(page.locator(".token").nth(150)).to_be_attached()
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    expect(page.locator(".token").last).to_be_in_viewport()
    server.wait_for_queue(0)

    count = page.locator(".token").count()
    button(page, "Continue").click()
    expect(page.locator(".token").nth(count)).to_be_attached()
    server.stop()
    expect(page.get_by_role("alert")).to_contain_text("Start gpt2kit serve again, then press Continue")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    text = shown(page)
    button(page, "Generate").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    assert shown(page) == text

    port = server.address[1]
    server = serve(lm, port=port, name="tiny", limits=Limits(max_tokens=5))
    button(page, "Continue").click()
    expect(page.get_by_role("status")).to_contain_text("5 tokens in")
    server.stop()
    serve(gpt2kit.load_classifier(classifier_folder, engine="numba", threads=1), port=port)
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # or within three seconds
    expect(button(page, "Classify")).to_be_visible()


GRAPHEMES = ["👍🏽", "🇺🇸", "❤️", "你", "好"]
RECITED = '<img src=x onerror="document.title=1">\n<b>1 2</b>' + "".join(GRAPHEMES) + " مرحبا"


@pytest.fixture(scope="module")
def reciter(tmp_path_factory, lm):
    """A model that says RECITED after any one token, and then ends the text."""
    folder = save_tiny_model(tmp_path_factory.mktemp("reciter"))
    oracle = tiny_oracle(tie_word_embeddings=False, n_embd=96)
    with torch.no_grad():
        for name, parameter in oracle.named_parameters():
            parameter.fill_(".ln_" in name and name.endswith("weight"))
        for place, token in enumerate([*lm.tokenizer.encode(RECITED), END]):
            oracle.transformer.wpe.weight[place, place] = 1
            oracle.lm_head.weight[token, place] = 1 if place == 0 else 4  # all but the first are certain
        oracle.lm_head.weight[END, 0] = 0.5
    oracle.save_pretrained(folder)
    return gpt2kit.load(folder, engine="numba", threads=1)


def test_the_text_is_exact_in_whole_graphemes_and_ends_where_the_model_ends_it(visit, serve, reciter):
    page = visit(serve(reciter), permissions=["clipboard-read"])
    start(page, 80, "<", temperature=0)
    assert finished(page) == "<" + RECITED
    assert page.locator("main img, b").count() == 0
    patches = page.locator(".token").all_text_contents()
    assert set(GRAPHEMES) < set(patches) and patches.count("") == 1  # the last stands for the end
    expect(button(page, "Continue")).to_be_disabled()
    button(page, "Copy").click()
    assert page.evaluate("navigator.clipboard.readText()").replace("\r\n", "\n") == "<" + RECITED

    page.locator(".token", has_text="👍🏽").click()
    expect(page.locator("#parts button")).to_have_count(len(reciter.tokenizer.encode("👍🏽")))
    page.locator(".token").first.click()
    page.locator(".rank", has_text="<|endoftext|>").click()
    expect(page.get_by_role("status")).to_have_text("The text ends there.")
    assert shown(page) == "<"


def test_a_templates_next_turn_is_no_part_of_the_reply(visit, serve, reciter):
    template = "{% for m in messages %}{{ m.content }}{{ '\\n<b>' if m.role == 'assistant' }}{% endfor %}"
    tokenizer = reciter.tokenizer.with_chat_template(template)
    checkpoint = dataclasses.replace(reciter.checkpoint, load_tokenizer=lambda: tokenizer)
    page = visit(serve(gpt2kit.LanguageModel(checkpoint, reciter.engine)))
    fill(page, temperature=0)
    page.get_by_label("Message").fill("<")
    page.keyboard.press("Enter")
    assert finished(page) == RECITED.partition("\n")[0]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_on_a_phone_a_picked_token_stays_in_view(visit, serve, reciter, scheme):
    page = visit(serve(reciter), viewport={"width": 320, "height": 640}, color_scheme=scheme, has_touch=True)
    start(page, 80, "<", temperature=0)
    finished(page)
    low, panel = page.locator(".token").last, page.locator("#panel")
    for close in (
        lambda: page.keyboard.press("Escape"),
        lambda: page.touchscreen.tap(3, 100),
        button(page, "Close").tap,
    ):
        low.tap()
        box = low.bounding_box()
        assert 0 < box["y"] < box["y"] + box["height"] <= panel.bounding_box()["y"]
        close()
        expect(panel).to_be_hidden()
    low.tap()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert_accessible(page)

    def colour(selector, name):
        return page.locator(selector).evaluate(f"element => getComputedStyle(element).{name}")

    shades = [colour(f".token:nth-child({place})", "backgroundColor") for place in (1, 2, 3)]
    assert shades[0] != shades[1] == shades[2]
    paper, ink = (int(re.search(r"\d+", colour("body", name))[0]) for name in ("backgroundColor", "color"))
    assert (paper > 200 > 50 > ink) if scheme == "light" else (ink > 200 > 50 > paper)


def test_your_own_text_is_scored_and_inside_shows_the_librarys_trace(visit, served, lm):
    page, ids = visit(served), lm.tokenizer.encode(PROMPT)
    button(page, "Score").click()
    expect(page.locator("#perplexity")).to_contain_text("4 tokens")
    figure = re.search(r"perplexity ([\d,.]+)", page.locator("#perplexity").text_content())[1]
    assert float(figure.replace(",", "")) == pytest.approx(lm.score(PROMPT).perplexity, rel=1e-4)
    page.get_by_label("Show ids").check()
    tokens = page.locator(".token")
    beneath = tokens.evaluate_all("spans => spans.map(span => getComputedStyle(span, '::after').content)")
    assert beneath == [f'"{token}"' for token in ids]

    tokens.nth(2).click()
    button(page, "Inside").click()
    trace = gpt2kit.inspect(lm, PROMPT)
    page.get_by_title("Layer 1, head 2").click()
    expect(page.get_by_role("combobox", name="Head")).to_have_value("2")
    shares = tokens.evaluate_all("spans => spans.map(span => parseFloat(span.title) || 0)")
    assert shares == pytest.approx(100 * trace.attention[1, 2, 2], abs=0.06)
    guesses = [label for layer in trace.lens.labels for label in layer[1:3]]
    assert page.locator(".guess .name").all_text_contents() == guesses
    assert page.locator("#arcs path").count() == (trace.attention[1, 2, 2, :2] >= 0.02).sum()
    assert_accessible(page)

    button(page, "Alternatives").click()
    page.locator(".rank").first.click()
    assert finished(page).startswith("Every effort" + lm.generate(ids[:2], 1).text)


def test_without_torch_inside_says_how_to_get_it(visit, served, monkeypatch):
    monkeypatch.setattr("gpt2kit.errors.find_spec", lambda name: None)
    page = visit(served)
    start(page, 1)
    page.locator(".token").click()
    button(page, "Inside").click()
    expect(page.locator("#panel-note")).to_contain_text("pip install torch")


def test_a_key_then_two_instructions_and_undo_and_then_a_chat(visit, serve, instruction_model):
    page = visit(serve(instruction_model, access=Access("secret")))
    for wrong in ("wrong", "secret\u2019"):
        page.get_by_label("API key").fill(wrong)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That is not this server's key.")
    page.get_by_label("API key").fill("secret")
    page.keyboard.press("Enter")
    start(page, 5, "Add", input="2, 3")
    answer = finished(page)
    assert answer == instruction_model.generate("Add", 5, input="2, 3", **SAMPLING).text
    start(page, 5, "Sing", input="")
    assert finished(page) != answer
    button(page, "Undo").click()
    assert (shown(page), page.input_value("#prompt"), page.input_value("#input")) == (answer, "Add", "2, 3")

    button(page, "Chat").click()
    messages = []
    for said in ("<b>Hi</b>", "More"):
        page.get_by_label("Message").fill(said)
        page.keyboard.press("Enter")
        messages.append({"role": "user", "content": said})
        reply = instruction_model.chat(messages, max_new_tokens=5, **SAMPLING).text.lstrip()
        assert finished(page).lstrip() == reply
        assert page.locator("#conversation p").all_text_contents() == [each["content"] for each in messages]
        messages.append({"role": "assistant", "content": reply})
    assert_accessible(page)
    button(page, "Continue").click()
    assert (
        finished(page).lstrip()
        == instruction_model.chat(messages[:3], max_new_tokens=10, **SAMPLING).text.lstrip()
    )
    for _ in range(2):
        button(page, "Undo").click()
    assert (shown(page).lstrip(), page.input_value("#message")) == (messages[1]["content"], "More")


def test_a_classifiers_page_shows_its_labels_and_when_a_text_was_cut(visit, serve, classifier_folder):
    classifier = gpt2kit.load_classifier(classifier_folder, engine="numba", threads=1)
    page, expected = visit(serve(classifier)), classifier.predict("You won")
    page.get_by_role("textbox", name="Text").fill("You won")
    button(page, "Classify").click()
    ranked = sorted(expected.probabilities, key=expected.probabilities.get, reverse=True)
    expect(page.locator(".rank .name")).to_have_text(ranked)
    expect(page.locator(".chosen .name")).to_have_text(expected.label)
    expect(page.locator("#labels-note")).to_be_empty()
    page.get_by_role("textbox", name="Text").fill("word " * 100)
    button(page, "Classify").click()
    expect(page.locator("#labels-note")).to_contain_text("only its first 64 tokens were read")
    assert_accessible(page)


@pytest.fixture
def firefox(tmp_path):
    """Playwright drives only its own build of Firefox, so this is Mozilla's driver."""
    marionette = pytest.importorskip("marionette_driver.marionette")
    if not (path := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("no Firefox on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = str(tmp_path / "gecko.log")
    driver = marionette.Marionette(port=port, bin=path, headless=True, gecko_log=log, workspace=str(tmp_path))
    try:
        driver.start_session()
        driver.timeout.implicit = 30
        yield driver
    finally:
        driver.cleanup()


def test_the_main_path_in_firefox(firefox, served, lm):
    def find(selector):
        return firefox.find_element("css selector", selector)

    def finished():
        firefox.find_element("xpath", "//*[@id='status'][contains(., 'tokens in')]")
        return find("#output").get_property("textContent")

    firefox.navigate(served.url)
    find("summary").click()
    find("[name=seed]").send_keys("1")
    find("#generate[aria-disabled=false]").click()
    first = lm.generate(PROMPT, 80, logprobs=1, **SAMPLING)
    assert finished() == PROMPT + first.text
    firefox.refresh()
    find(".token").click()
    find(".rank[aria-disabled=false]").click()
    assert finished().startswith(PROMPT + lm.generate(PROMPT, 1).text)
    find("[data-panel=inside]").click()
    assert find(".guess .name").is_displayed()
    find("#undo").click()
    assert find("#output").get_property("textContent") == PROMPT + first.text
