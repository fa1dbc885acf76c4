"""Drives the chat page in headless Chromium, as its user would."""

import json
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

# Puts a stream that the test writes in place of each answer.
SCRIPTED_STREAM = """
const realFetch = fetch;
window.fetch = async (path, options) => {
  if (path !== "v1/chat/completions") return realFetch(path, options);
  window.request = JSON.parse(options.body);
  const start = (controller) => (window.stream = controller);
  options.signal.onabort = () => stream.error(options.signal.reason);
  return new Response(new ReadableStream({ start }));
};
window.write = (delta, finish_reason) => {
  const event = { model: "scripted", choices: [{ delta, finish_reason }] };
  stream.enqueue(new TextEncoder().encode(`data: ${JSON.stringify(event)}\\n\\n`));
  if (finish_reason) stream.close();
};
"""


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "install Chromium"
    # Unlike a loopback address, this name is no secure context, as a server on another machine is not.
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP outcore.test 127.0.0.1"]
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


class Tab:
    def __init__(self, context, url):
        self.page, self.requests = context.new_page(), []
        self.page.on("request", lambda request: self.requests.append(request))
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.goto(url)
        self.box = self.page.get_by_label("Message", exact=True)
        self.state = self.page.get_by_role("status")
        self.questions = self.page.locator(".user .text")
        self.answers = self.page.locator(".assistant .text")
        self.notices = self.page.locator("footer")
        self.chats = self.page.locator("#chat-list a span")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def say(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def finish(self):
        """Waits for the end of the answer."""
        expect(self.page.locator("#send")).to_have_text("Send")

    def ask(self, text):
        self.say(text)
        self.finish()

    def set(self, **fields):
        """Fills in settings, by their labels."""
        self.button("Settings").click()
        for label, value in fields.items():
            self.page.get_by_label(label.replace("_", " ")).fill(str(value))
        self.button("Done").click()

    def last_request(self):
        return json.loads([it for it in self.requests if it.url.endswith("/chat/completions")][-1].post_data)

    def sent(self):
        return [message["content"] for message in self.last_request()["messages"]]

    def write(self, content, finish_reason=None):
        """Adds to the answer, under SCRIPTED_STREAM."""
        self.page.evaluate("([content, reason]) => write({ content }, reason)", [content, finish_reason])
