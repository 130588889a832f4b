"""What the page says and does when its server refuses, stops, hangs or comes back."""

import gpt2kit
from gpt2kit.server import Access, Limits

from .page import expect


def test_the_page_says_by_how_much_a_prompt_or_a_text_is_past_the_window(visit, served):
    page = visit(served)
    text = page.generate(4, " a" * 60)
    expect(page.note).to_be_hidden()
    page.set(prompt=" a" * 1100)
    for button in ("Generate", "Score"):
        assert page.press(button) == text
        expect(page.alert).to_have_text(
            "That is 1,036 tokens too long for the model's window of 64 tokens. Shorten it."
        )
    page.press("Restore it", "Continue", "Inside")
    expect(page.note).to_contain_text("outgrown the window of 64 tokens")
    page.tokens.last.click()
    expect(page.panel_note).to_contain_text("only the tokens that fit")


def test_a_stream_can_be_stopped_and_outlasts_its_server(visit, serve, lm, classifier_folder):
    server = serve(lm, name="tiny", limits=Limits(max_tokens=10**9, max_logprobs=10**12))
    page = visit(server, size=(390, 500), hurried=True)
    page.start(10**9)
    expect(page.tokens.nth(150)).to_be_attached()
    page.keyboard.press("Escape")
    expect(page.status).to_have_text("Stopped.")
    expect(page.tokens.last).to_be_in_viewport()
    server.wait_for_queue(0)

    count = page.tokens.count()
    page.button("Continue").click()
    expect(page.tokens.nth(count)).to_be_attached()
    # A reader who scrolls up, even a little, is left there while the text grows.
    place, count = page.evaluate("scrollBy(0, -30); [scrollY, document.querySelectorAll('.token').length]")
    expect(page.tokens.nth(count + 30)).to_be_attached()
    assert page.evaluate("scrollY") == place
    server.stop()
    expect(page.alert).to_contain_text("The server is not answering")
    expect(page.alert).to_be_in_viewport()
    text = page.finished()
    expect(page.note.first).to_contain_text("cut short")

    port = server.address[1]
    server = serve(lm, port=port, name="tiny", limits=Limits(max_tokens=5))
    expect(page.alert).to_be_hidden()
    page.press("Continue")
    expect(page.alert).to_have_text("Tokens must be a whole number from 1 to 5.")
    page.set(max_tokens=5)
    assert page.press("Continue").startswith(text)
    expect(page.status).to_contain_text("5 tokens in")
    server.stop()
    serve(gpt2kit.load_classifier(classifier_folder, engine="numba", threads=1), port=port)
    expect(page.button("Classify")).to_be_visible()


def test_a_server_that_hangs_is_reported_and_inside_tries_again_when_it_is_back(visit, served):
    page = visit(served, hurried=True)
    page.generate(2)
    page.route("**/v1/inspect", lambda route: route.abort())
    page.tokens.last.click()
    with page.expect_event("requestfailed"):
        page.press("Inside")
    page.evaluate("window.timeout = AbortSignal.timeout; AbortSignal.timeout = () => timeout(100); null")
    page.route("**/v1/models", lambda route: None)  # never answered
    expect(page.alert).to_contain_text("The server is not answering")
    expect(page.locator("#inside")).to_be_hidden()

    page.evaluate("AbortSignal.timeout = timeout; null")
    page.unroute_all()
    expect(page.alert).to_be_hidden()
    expect(page.locator("#inside")).to_be_visible()


def test_without_torch_inside_says_how_to_get_it_and_the_rest_works(visit, served, monkeypatch):
    monkeypatch.setattr("gpt2kit.errors.find_spec", lambda name: None)
    page = visit(served)
    page.generate(1)
    page.tokens.last.click()
    page.press("Inside")
    expect(page.panel_note).to_contain_text("pip install")
    expect(page.alert).to_be_hidden()
    page.press("Alternatives")
    page.locator(".rank").first.click()
    expect(page.tokens).to_have_count(6)


def test_the_key_is_asked_for_and_never_stored_and_each_page_has_its_own_cache_key(visit, serve, lm):
    server, cache_keys = serve(lm, access=Access("s3cr3t")), []
    for wrong in ("wrong", "s3cr3t\u2019"):
        page = visit(server)
        page.get_by_label("API key").fill(wrong)
        page.keyboard.press("Enter")
        expect(page.alert).to_have_text("That is not this server's key.")
        page.get_by_label("API key").fill("s3cr3t")
        page.keyboard.press("Enter")
        for button in ("Score", "Generate"):
            with page.expect_request("**/v1/completions") as sent:
                page.press(button)
            cache_keys.append(sent.value.post_data_json["prompt_cache_key"])
    assert cache_keys[0] == cache_keys[1] != cache_keys[2] == cache_keys[3]
    page.reload()
    stored = page.evaluate("JSON.stringify(sessionStorage)")
    assert "effort" in stored and "s3cr3t" not in stored
