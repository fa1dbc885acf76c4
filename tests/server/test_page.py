"""The page, in headless Chromium."""

import itertools
import json
import re
import signal
import time

import pytest
import scripted
from chat_page import SCRIPTED_STREAM, Tab, chromium
from harness import CASES, TINY, Server, wait_for
from playwright.sync_api import expect
from test_operations import LONG, LONG_PROMPT, PLAIN

TEMPLATE = "{# <think> #}{% for it in messages %}{{ it.role }}: {{ it.content }}\n{% endfor %}."
SHORT, CUE = "The tide is in.", "Show me all"
CODE = 'if a < b:\n    print("é😀")'
MARKUP = '<img src="/stolen" onerror="throw 1"> <script>throw 2</script>'
RICH = f"""# Tides

They are **high** or `low`: see [the table][t], not [this](javascript:throw(3)) ![chart](http://127.0.0.1/stolen).

| Port | Metres |
|---|--:|
| Brest | 7.5 |

```python
{CODE}
```

3. Inline {MARKUP}

[t]: http://127.0.0.1/table"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def profile(browser):
    """Makes a browser's profile, in which no script may fail."""
    contexts, errors = [], []

    def make(**options):
        contexts.append(browser.new_context(**options))
        contexts[-1].on("weberror", lambda error: errors.append(error.error))
        return contexts[-1]

    yield make
    for context in contexts:
        context.close()
    assert not errors


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    model = scripted.make_model(folder / "model", TEMPLATE, {None: SHORT, CUE: f"<think>The *moon*.</think>{RICH}"})
    server = Server(folder, model, *scripted.FLAGS, "--ctx-size", 256, "--threads", 1)
    yield server
    server.close()


def test_it_asks_for_the_key_chats_and_copies_as_on_another_machine(profile, real):
    assert real.ask("/markdown", {"text": "a"}, headers={"Authorization": "Bearer no"})[0] == 401
    assert real.ask("/markdown", {"text": "a"}, headers={"Origin": "http://outcore.test"})[0] == 403
    url, question = f"http://outcore.test:{real.port}", CASES["default_system"]["messages"][0]["content"]
    tab = Tab(profile(), url)
    expect(tab.state).to_have_text("locked")
    tab.ask(question)
    expect(tab.box).to_have_value(question)
    for key, state in [("wrong ключ", "refused this API key"), (real.key, "was missing or wrong")]:
        tab.page.get_by_label("API key").fill(key)
        tab.button("Use key").click()
        expect(tab.notices).to_contain_text(state)
    expect(tab.page.get_by_label("Model", exact=True)).to_contain_text("SmolLM2")
    expect(tab.page.locator("#tiers")).to_contain_text(re.compile(r"RAM\d+ MiB of .*weights 2\d\d MiB"))
    tab.set(Max_tokens=3)
    tab.button("Try again").click()
    expect(tab.answers).to_have_text("Ice floats on")
    tab.button("Continue").click()
    expect(tab.answers).to_have_text("Ice floats on water because of")

    assert not tab.page.evaluate("isSecureContext")
    tab.button("Copy").first.click()
    tab.box.press("Control+V")
    expect(tab.box).to_have_value(question)
    assert all(request.url.startswith(url) for request in tab.requests)


def test_markdown_is_drawn_and_copied_and_runs_and_loads_nothing(profile, server):
    tab = Tab(profile(permissions=["clipboard-read", "clipboard-write"]), server.url)
    page, answer = tab.page, tab.answers
    tab.ask(CUE + MARKUP[:19])
    expect(tab.questions).to_have_text(CUE + MARKUP[:19])
    expect(answer.get_by_role("link")).to_have_text(["the table", "Image: chart"])
    expect(answer.locator("h1, strong, p code, th, td.right")).to_have_text(
        ["Tides", "high", "low", "Port", "Metres", "7.5"]
    )
    expect(answer.locator("ol[start='3']")).to_have_text(f"Inline {MARKUP}")
    assert page.locator("main img, main script").count() == 0
    for copy, text in zip(
        tab.button("Copy").element_handles()[1:], ["Port\tMetres\nBrest\t7.5", CODE, RICH], strict=True
    ):
        copy.click()
        assert page.evaluate("navigator.clipboard.readText()") == text
    expect(page.get_by_text("moon")).to_be_hidden()
    page.locator(".reasoning summary").click()
    expect(page.locator(".reasoning em")).to_have_text("moon")
    tab.button("Source").click()
    assert page.locator(".source").text_content() == RICH
    assert not [request for request in tab.requests if "stolen" in request.url]

    # The policy holds even for a script that is careless.
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = 'a'")
    load = "url => new Promise(done => { onsecuritypolicyviolation = e => done(e.violatedDirective); new Image().src = url })"
    assert page.evaluate(load, f"{server.url}/health") == "img-src"


def test_the_request_is_what_the_screen_shows_through_edits_retries_and_a_reload(profile, server):
    tab = Tab(profile(), server.url)
    page = tab.page
    tab.set(System_prompt="Be brief.", Temperature=0.5, Seed=7)
    tab.ask("one")
    tab.ask("two")
    tab.button("Edit").first.click()
    page.get_by_label("Edited text").first.fill("  uno")
    tab.box.fill("unsent")
    page.reload()
    expect(tab.box).to_have_value("unsent")
    tab.button("Send edit").click()
    tab.finish()
    assert tab.sent() == ["Be brief.", "  uno"]
    assert tab.last_request().items() >= {"model": "model", "temperature": 0.5, "seed": 7}.items()
    expect(tab.questions).to_have_text(["uno"])
    expect(page.locator("#system-shown")).to_contain_text("Be brief.")

    tab.button("Previous version").click()
    tab.button("Retry").last.click()
    tab.finish()
    assert tab.sent() == ["Be brief.", "one", SHORT, "two"]
    expect(page.locator(".versions:visible")).to_have_text(["‹1 / 2›", "‹2 / 2›"])
    tab.button("Settings").click()
    page.get_by_text("The exact prompt").click()
    expect(page.locator("#exact-prompt pre")).to_contain_text(f"user: two\nassistant: {SHORT}\nuser: unsent")
    with page.expect_download() as download:
        tab.button("Download this chat").click()
    assert [it["content"] for it in json.loads(download.value.path().read_text())] == [*tab.sent(), SHORT]
    page.keyboard.press("Escape")

    tab.button("New chat").click()
    tab.ask("three")
    page.get_by_label("Search the chats").fill("TWO")
    expect(tab.chats).to_have_text(["one"])
    tab.button("Delete one").click()
    expect(tab.chats).to_have_text([])
    tab.button("Undo").click()
    expect(tab.questions).to_have_text(["one", "two"])
    expect(tab.box).to_have_value("unsent")


def test_a_full_context_returns_the_message_and_offers_to_make_room(profile, server):
    tab = Tab(profile(), server.url)
    texts = [letter * 90 for letter in "#%&"]
    for text in texts:
        tab.ask(text)
    expect(tab.notices).to_contain_text("context of 256 tokens is full")
    expect(tab.box).to_have_value(texts[2])
    expect(tab.questions).to_have_text(texts[:2])
    tab.button("Leave out the oldest messages").click()
    tab.finish()
    assert tab.sent() == tab.page.locator("article:not(.left-out) .text").all_text_contents()[:-1]
    assert tab.sent()[-1] == texts[2] and texts[0] not in tab.sent()


def test_two_tabs_follow_each_other_and_keep_both_sides_of_a_conflict(profile, server):
    context = profile()
    context.add_init_script(SCRIPTED_STREAM)
    first = Tab(context, server.url)
    first.say("shared")
    first.write("Begun", "stop")
    expect(first.chats).to_have_text(["shared"])
    second = Tab(context, first.page.url)
    first.say("from the first")
    expect(second.questions).to_have_text(["shared", "from the first"])
    second.say("from the second")
    second.write("Second", "stop")
    expect(second.answers.last).to_have_text("Second")
    first.write("First", "stop")
    expect(first.notices).to_contain_text("Both are kept")
    expect(second.chats).to_have_text(["shared", "shared (copy)"])
    for tab, answers in [(first, ["Begun", "First"]), (second, ["Begun", "", "Second"])]:
        tab.page.reload()
        expect(tab.answers).to_have_text(answers)


def test_a_full_storage_is_told_and_the_chat_can_be_downloaded(profile, server):
    context = profile()
    tools = context.new_cdp_session(context.new_page())
    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    tab = Tab(context, server.url)
    tab.ask("precious")
    expect(tab.notices).to_contain_text("“precious” is not saved, because the browser's storage is full")
    tab.button("New chat").click()
    with tab.page.expect_download() as download:
        tab.button("Download").click()
    assert [it["content"] for it in json.loads(download.value.path().read_text())] == ["precious", SHORT]
    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    tab.button("Save again").click()
    expect(tab.notices).not_to_contain_text("not saved")

    tab.page.evaluate("for (let n = 1 << 23; n; n >>= 1) try { localStorage[n] = 'x'.repeat(n) } catch {}")
    tab.box.fill("A draft that has no room. " * 10)
    expect(tab.notices).to_contain_text("what you have typed will be lost")
    tab.page.reload()
    expect(tab.chats).to_have_text(["precious"])


def test_the_text_that_is_parsed_grows_no_faster_than_the_answer(profile, server):
    tab = Tab(profile(), server.url)
    # The view gets its pieces one by one, and may parse after each, as with the slowest model.
    measure = """async ([start, piece, count]) => {
      const { MarkdownView } = await import("/page/markdown.js");
      const [realFetch, realTimeout, view] = [fetch, setTimeout, new MarkdownView()];
      let [parsed, asking] = [0, 0];
      window.setTimeout = (then, ms) => (ms < 100 ? then() : realTimeout(then, ms));
      window.fetch = (path, options) => {
        if (path === "markdown") parsed += JSON.parse(options.body).text.length;
        return realFetch(path, options);
      };
      const parse = view.parse.bind(view);
      view.parse = () => (asking = parse());
      document.body.append(view.node);
      for (const text of [start, ...Array(count).fill(piece)]) {
        view.append(text);
        await asking;
        await null;
      }
      const shown = view.node.textContent.split("tide").length - 1;
      view.node.remove();
      [window.fetch, window.setTimeout] = [realFetch, realTimeout];
      return [parsed / view.source.length, shown];
    }"""
    line = "tide" + " and" * 9 + "\n"
    # With no limit, these would parse 15 and 120 times their length.
    for start, piece, count, most in [("", line + "\n", 30, 3), ("```\n" + line * 100, line, 180, 33)]:
        times, shown = tab.page.evaluate(measure, [start, piece, count])
        assert 0.9 < times <= most and shown == (start + piece * count).count("tide")


def test_a_stream_that_is_stopped_or_cut_keeps_its_text_and_goes_on(profile, server):
    context = profile()
    context.add_init_script(SCRIPTED_STREAM)
    tab = Tab(context, server.url)
    tab.say("go")
    tab.box.fill("meanwhile")
    tab.button("Stop").click()
    expect(tab.box).to_have_value("go\n\nmeanwhile")
    tab.box.press("Enter")
    tab.write("One 😀.\n\n**Two**\n\nThr")
    expect(tab.answers.locator("p")).to_have_text(["One 😀.", "Two", "Thr"])
    tab.write("ee")
    expect(tab.answers.locator("p")).to_have_text(["One 😀.", "Two", "Three"])
    tab.page.evaluate("stream.close()")
    expect(tab.notices).to_contain_text("The answer was cut off")
    tab.button("Try again").click()
    assert tab.page.evaluate("request.continue_final_message && request.messages[1].content.endsWith('Three')")
    tab.write(" and four")
    tab.box.press("Escape")
    expect(tab.page.locator(".status")).to_have_text("Stopped.")
    expect(tab.answers.locator("p")).to_have_text(["One 😀.", "Two", "Three and four"])


def test_a_long_prompt_is_no_hang_but_a_stuck_model_and_a_suspended_or_dead_server_are_told(profile, serve):
    server = serve(*LONG, "--threads", 1, "--sse-ping-interval", 0.05)
    context = profile()
    context.clock.install()
    tab = Tab(context, server.url)
    page = tab.page
    reading = server.send(PLAIN, LONG_PROMPT)
    expect(page.locator("#requests")).to_contain_text(re.compile(r"Reading[1-9][\d,]* of 190,000 tokens"))
    tab.say("next")
    expect(page.locator(".status")).to_contain_text("1 running and 1 waiting")
    page.clock.set_system_time(time.time() + 600)
    expect(page.locator("#requests")).not_to_have_text(page.locator("#requests").text_content())
    expect(page.locator("#notices")).to_be_empty()

    stuck = server.ok("/stats")
    page.route("**/stats", lambda route: route.fulfill(json=stuck))
    expect(page.locator("#requests")).to_contain_text(f"Reading{stuck['running'][0]['read']:,} of")
    page.clock.set_system_time(time.time() + 1200)
    expect(tab.notices).to_contain_text("the model has not moved on")
    page.unroute("**/stats")

    server.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: page.clock.fast_forward(11_000) or "has stopped answering" in tab.notices.text_content())
    expect(page.locator("#stale")).to_contain_text("These figures are stale")
    expect(tab.button("Stop waiting")).to_be_visible()
    server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#stale")).to_be_hidden()

    server.process.kill()
    reading.close()
    expect(tab.notices).to_contain_text("The server cannot be reached")
    expect(tab.notices).to_contain_text("No answer came")
    expect(tab.box).to_have_value("next")

    names = ["<i>llama</i>", "tuned"]
    flags = ["--port", server.port, "--alias", names[0], f"--adapter={names[1]}={TINY / 'llama-lora-a'}", "-n", 1]
    serve(*flags, model="llama")
    expect(page.locator("#model option")).to_have_text(names)
    page.get_by_label("Model", exact=True).select_option("tuned")
    tab.button("Try again").click()
    expect(page.locator(".assistant small")).to_contain_text("tuned · read")


def test_it_fits_a_phone_works_by_keyboard_and_counts_weights_on_disk(profile, server):
    context = profile(viewport={"width": 360, "height": 640}, color_scheme="dark")
    stats = server.ok("/stats") | {"weights_on_disk_bytes": 3 << 30}
    stats["tiers"][2] |= {"bytes": 1 << 30, "budget": 5 << 30, "accounts": [["context", 1 << 30]]}
    stats |= {"cache_hit_rate": 0.25, "running": [{"prompt_tokens": 9, "read": 9, "written": 1}]}
    tokens = itertools.count()
    context.route("**/stats", lambda route: route.fulfill(json=stats | {"generated_tokens": next(tokens)}))
    tab = Tab(context, server.url)
    page = tab.page
    expect(tab.box).to_be_focused()
    page.keyboard.type(CUE + "\n")
    expect(tab.answers.get_by_role("table")).to_be_visible()
    assert page.evaluate("[document.body, scroller].every(it => it.scrollWidth <= 360)")
    colours = page.evaluate("(s = getComputedStyle(document.body), [s.backgroundColor, s.color])")
    assert [int(re.findall(r"\d+", colour)[0]) > 128 for colour in colours] == [False, True]

    tab.button("Memory").press("Enter")
    expect(page.locator("#tiers section").last).to_have_text("Disk4 GiB of 8 GiBweights 3 GiBcontext 1 GiB")
    expect(page.locator("#rates dd")).to_have_text([re.compile(r"\d\.\d"), "25%", "–"])
    for key in ["Tab", "Tab", "Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_text("also called the KV cache")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#panel")).to_be_hidden()
    expect(tab.button("Memory")).to_be_focused()
