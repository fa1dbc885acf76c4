// One message on the screen, with its buttons.

import { isEmpty, versionsOf } from "./chat.js";
import { edit, resume, retry, showVersion } from "./conversation.js";
import { button, copyButton, element, fitHeight, number, setText, submitOnEnter } from "./dom.js";
import { draft, setDraft } from "./drafts.js";
import { current } from "./library.js";
import { MarkdownView } from "./markdown.js";

const ENDINGS = {
  length: "Cut short at the limit on tokens.",
  stopped: "Stopped.",
  failed: "Cut off before its end.",
};
const UNFINISHED = "Unfinished: another tab is writing this answer, or its tab was closed.";

/** The arrows between the versions of a message. */
class Versions {
  #count = element("span");
  #all = [];
  #index = 0;

  constructor() {
    this.previous = button("‹", () => this.#step(-1), { className: "quiet previous", label: "Previous version" });
    this.next = button("›", () => this.#step(1), { className: "quiet next", label: "Next version" });
    this.node = element("span", "versions", this.previous, this.#count, this.next);
  }

  #step(by) {
    const other = this.#all.at((this.#index + by) % this.#all.length);
    showVersion(other);
    document.querySelector(`[data-id="${other.id}"] ${by < 0 ? ".previous" : ".next"}`).focus();
  }

  draw(message) {
    this.#all = versionsOf(current.chat, message);
    this.#index = this.#all.indexOf(message);
    this.node.hidden = this.#all.length < 2;
    this.previous.disabled = this.next.disabled = Boolean(current.answer);
    setText(this.#count, `${this.#index + 1} / ${this.#all.length}`);
  }
}

class MessageView {
  versions = new Versions();
  retry = button("Retry", () => retry(this.message));
  actions = element("div", "actions", this.versions.node, copyButton(() => this.message.content));

  constructor(message, label) {
    this.message = message;
    this.node = element("article", message.role);
    this.node.dataset.id = message.id;
    this.node.setAttribute("aria-label", label);
  }

  draw(message, { isLeftOut }) {
    this.message = message;
    this.node.classList.toggle("left-out", isLeftOut);
    this.versions.draw(message);
    this.retry.disabled = Boolean(current.answer);
  }
}

export class UserView extends MessageView {
  #text = element("p", "text");
  #edit = button("Edit", () => this.#startEdit());
  #box = Object.assign(element("textarea"), { rows: 1, dir: "auto" });
  #send = element("button", "primary", "Send edit");
  #cancel = button("Cancel", () => this.#endEdit(), { className: "" });
  #editor = element("form", "editor", this.#box, element("p", "buttons", this.#cancel, this.#send));

  constructor(message) {
    super(message, "You");
    Object.assign(this.#text, { textContent: message.content, dir: "auto" });
    this.actions.append(this.#edit, this.retry);
    this.node.append(this.#text, this.#editor, this.actions);
    this.#box.setAttribute("aria-label", "Edited text");
    submitOnEnter(this.#box);
    this.#box.addEventListener("input", () => setDraft(this.#draftName, this.#box.value));
    this.#box.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && this.#box.value === this.message.content) this.#endEdit();
    });
    this.#editor.addEventListener("submit", (event) => {
      event.preventDefault();
      const text = this.#box.value;
      if (current.answer || !text.trim()) return;
      setDraft(this.#draftName, null);
      edit(this.message, text);
    });
  }

  get #draftName() {
    return `${current.chat.id}/${this.message.id}`;
  }

  #startEdit() {
    setDraft(this.#draftName, this.message.content);
    this.#box.focus();
  }

  #endEdit() {
    setDraft(this.#draftName, null);
    this.#edit.focus();
  }

  draw(message, place) {
    super.draw(message, place);
    this.retry.hidden = !place.isLast || place.isLeftOut;
    this.#send.disabled = Boolean(current.answer);
    const edited = draft(this.#draftName);
    this.#editor.hidden = edited === null;
    this.#text.hidden = this.actions.hidden = edited !== null;
    if (edited === null) return;
    if (this.#box.value !== edited) this.#box.value = edited;
    fitHeight(this.#box);
  }
}

function usageText({ model, usage }) {
  if (!usage) return model ?? "";
  const read = `read ${number(usage.read)} tokens (${number(usage.cached)} cached)`;
  const rate = usage.rate ? ` at ${usage.rate.toFixed(1)}/s` : "";
  return `${model} · ${read}, wrote ${number(usage.written)}${rate}`;
}

export class AssistantView extends MessageView {
  #summary = element("summary");
  #reasoning = new MarkdownView();
  #fold = element("details", "reasoning", this.#summary, this.#reasoning.node);
  #content = new MarkdownView();
  #source = element("p", "source");
  #showSource = button("Source", () => this.#toggleSource());
  #resume = button("Continue", () => resume(this.message));
  #status = element("p", "status");
  #usage = element("small");

  constructor(message) {
    super(message, "The model");
    this.#content.node.classList.add("text");
    this.#content.node.dir = "auto";
    this.#source.hidden = true;
    this.#showSource.setAttribute("aria-pressed", false);
    this.actions.append(this.#showSource, this.retry, this.#resume, this.#usage);
    this.node.append(this.#fold, this.#content.node, this.#source, this.#status, this.actions);
    this.#fold.addEventListener("toggle", () => this.#catchUp());
  }

  get #isLive() {
    return current.answer?.message === this.message;
  }

  /** Markdown hides some of a text, such as a link's address. The source is all that the model is sent. */
  #toggleSource(isShown = this.#source.hidden) {
    this.#source.hidden = !isShown;
    this.#source.textContent = isShown ? this.message.content : "";
    this.#content.node.hidden = isShown;
    this.#showSource.setAttribute("aria-pressed", isShown);
  }

  /** Gives the views the text that they lack. Folded reasoning costs nothing until it is opened. */
  #catchUp() {
    const update = (view, text) => {
      view.append(text.slice(view.source.length));
      if (!this.#isLive) view.finish();
    };
    if (this.#fold.open) update(this.#reasoning, this.message.reasoning);
    update(this.#content, this.message.content);
  }

  grow({ content, reasoning }) {
    const isCaughtUp = this.#reasoning.source.length + reasoning.length === this.message.reasoning.length;
    if (this.#fold.open && isCaughtUp) this.#reasoning.append(reasoning);
    this.#content.append(content);
    this.drawStatus();
  }

  drawStatus() {
    const { message } = this;
    this.#fold.hidden = !message.reasoning;
    setText(this.#summary, this.#isLive && !message.content ? "Reasoning…" : "Reasoning");
    if (this.#isLive) return setText(this.#status, current.answer.hasText ? "" : current.answer.activity());
    const ending = message.ending ? ENDINGS[message.ending] : UNFINISHED;
    setText(this.#status, ending ?? (isEmpty(message) ? "The model wrote nothing." : ""));
  }

  draw(message, place) {
    super.draw(message, place);
    this.node.setAttribute("aria-busy", this.#isLive);
    this.actions.hidden = this.#isLive;
    if (!this.#source.hidden) this.#toggleSource(!this.#isLive);
    const isCutShort = !message.ending || message.ending in ENDINGS;
    this.#resume.hidden = !(isCutShort && message.content && place.isLast && !place.isLeftOut);
    setText(this.#usage, usageText(message));
    this.drawStatus();
    this.#catchUp();
  }
}
