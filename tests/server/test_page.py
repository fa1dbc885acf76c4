"""The page, in headless Chromium."""

import re
import shutil

import pytest
from harness import CASES
from playwright.sync_api import expect, sync_playwright
from test_operations import LONG, LONG_PROMPT, PLAIN


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def add_to_requests(page, fields):
    page.route("**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_it_asks_for_the_key_chats_and_fetches_nothing_from_outside(page, real):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    add_to_requests(page, {"ignore_eos": True})
    page.goto(real.url)
    expect(page.get_by_role("status")).to_have_text("locked")
    page.get_by_label("API key").fill(real.key)
    page.get_by_role("button", name="Use key").click()
    expect(page.locator("#model")).to_contain_text("SmolLM2")
    expect(page.locator("#tiers")).to_contain_text(re.compile(r"RAM\d+ MiB of .*weights 2\d\d MiB"))
    say(page, CASES["default_system"]["messages"][0]["content"])
    expect(page.locator(".assistant .text")).to_contain_text("Ice floats", timeout=20_000)
    expect(page.locator("#speed")).to_have_text(re.compile(r"\d+\.\d"), timeout=20_000)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_have_text("ready")
    assert all(url.startswith(real.url) for url in urls)


def test_markup_stays_text_and_prefill_and_errors_show_in_light_and_dark(page, serve):
    server, markup = serve(*LONG, "--queue-size", 0, "--alias", "<i>tiny</i>"), '<img src=x onerror="throw 1"><b>a</b>'
    add_to_requests(page, {"json_schema": {"const": markup}})
    page.goto(server.url)
    say(page, markup)
    expect(page.locator(".assistant small")).to_contain_text("wrote")
    expect(page.locator("#cache")).to_have_text("0%")
    expect(page.locator(".user")).to_have_text(markup)
    expect(page.locator(".assistant .text")).to_have_text('"' + markup.replace('"', '\\"') + '"')
    assert page.locator("main img, main b, header i").count() == 0

    reading = server.send(PLAIN, LONG_PROMPT)
    expect(page.locator("#requests")).to_contain_text(re.compile(r"Reading[1-9]\d* of 190000 tokens"))
    say(page, "again")
    expect(page.locator(".fault")).to_contain_text("queue is full")
    reading.close()
    for scheme, is_light in [("light", True), ("dark", False)]:
        page.emulate_media(color_scheme=scheme)
        colours = page.evaluate("(s = getComputedStyle(document.body), [s.backgroundColor, s.color])")
        assert [int(re.findall(r"\d+", colour)[0]) > 128 for colour in colours] == [is_light, not is_light]
