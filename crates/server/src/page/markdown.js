// Shows a model's text as Markdown. The server parses it, and answers with steps that build elements.
//
// The cost is linear in the text's length. Settled blocks are never sent or built again, and a long block that is still
// open is parsed only each time that it has grown by a share of itself. Until then, and whenever the server cannot
// parse, the newest text is shown as it is.

import { copyButton, element, sleep } from "./dom.js";
import { Refusal, ask } from "./server.js";

/** An open block up to this length is parsed at each change, and a longer one when this share of it is new. */
const SHORT_BLOCK = 4096;
const GROWTH = 1 / 32;
const PAUSE_MS = 60;
const RETRY_MS = 2000;
const TAGS = new Set("a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p span strong td th tr ul".split(" "));

function scrolling(node) {
  node.tabIndex = 0;
  return node;
}

/** The element that a step opens, as `outer`, and as `inner` where its content goes. */
function opened({ tag, language, start, align, address, image }) {
  if (tag === "pre") {
    const inner = element("code");
    const caption = element("figcaption", "", element("span", "", language ?? ""));
    caption.append(copyButton(() => inner.textContent.replace(/\n$/, "")));
    return { outer: element("figure", "", caption, scrolling(element("pre", "", inner))), inner };
  }
  if (tag === "table") {
    const inner = element("table");
    const row = ({ cells }) => [...cells].map((cell) => cell.innerText.replace(/\s+/g, " ")).join("\t");
    const caption = element("figcaption", "", element("span", "", "table"));
    caption.append(copyButton(() => [...inner.rows].map(row).join("\n")));
    return { outer: element("figure", "", caption, scrolling(element("div", "table", inner))), inner };
  }
  const made = element(TAGS.has(tag) ? tag : "span", align, ...(image ? ["Image: "] : []));
  if (start !== undefined) made.start = start;
  if (address) made.title = address;
  if (tag === "a") Object.assign(made, { href: address, target: "_blank", rel: "noopener noreferrer" });
  return { outer: made, inner: made };
}

function build(steps) {
  const root = document.createDocumentFragment();
  const parents = [root];
  for (const step of steps) {
    if (step === null) parents.pop();
    else if (typeof step === "string") parents.at(-1).append(step);
    else {
      const { outer, inner } = opened(step);
      parents.at(-1).append(outer);
      parents.push(inner);
    }
  }
  root.normalize();
  return [...root.childNodes];
}

/** The views that wait for the server. One asks at a time, since each request takes a place in the server's queue. */
const waiting = new Set();
let isAsking = false;
let isFailing = false;

async function askInTurn() {
  if (isAsking) return;
  isAsking = true;
  for (const view of waiting) {
    waiting.delete(view);
    if (view.node.isConnected) await view.parse();
  }
  isAsking = false;
}

export class MarkdownView {
  source = "";
  /** Shows the text that has not been parsed. */
  #plain = element("div", "plain");
  node = element("div", "markdown", this.#plain);
  #isFinished = false;
  /** The source of the open blocks, and their elements. */
  #open = "";
  #openNodes = [];
  /** The text after that source. */
  #unparsed = "";
  /** How much text has come since the server was last asked. */
  #newLength = 0;

  append(text) {
    if (!text) return;
    this.source += text;
    this.#unparsed += text;
    this.#newLength += text.length;
    this.#isFinished = false;
    const isDue = this.#isDue();
    // Text that is about to be parsed is held back, or its marks would flicker.
    if (!isDue || isFailing || this.#plain.hasChildNodes()) this.#plain.append(text);
    if (isDue) this.#enqueue();
  }

  /** Parses the text once more as a whole, since a reference may be defined after its use. */
  finish() {
    if (this.#isFinished || !this.source) return;
    this.#isFinished = true;
    this.#plain.textContent = this.#unparsed;
    this.#enqueue();
  }

  #isDue() {
    const length = this.#open.length + this.#unparsed.length;
    return this.#newLength > 0 && (length <= SHORT_BLOCK || this.#newLength >= GROWTH * length);
  }

  #enqueue() {
    waiting.add(this);
    askInTurn();
  }

  async parse() {
    const isWhole = this.#isFinished;
    // What follows a long block's last line is shown below the block, so it should start a line.
    const wholeLines = !isWhole && this.#open.length > SHORT_BLOCK && this.#unparsed.lastIndexOf("\n") + 1;
    const taken = this.#unparsed.slice(0, wholeLines || undefined);
    const text = isWhole ? this.source : this.#open + taken;
    this.#newLength = 0;
    let parsed;
    try {
      parsed = await ask("markdown", { text, partial: !isWhole });
    } catch (error) {
      return this.#fail(error);
    }
    isFailing = false;
    this.#unparsed = this.#unparsed.slice(taken.length);
    this.#show(parsed, text, isWhole);
    if (this.#isDue()) waiting.add(this);
    if (!isWhole) await sleep(PAUSE_MS);
  }

  async #fail(error) {
    this.#plain.textContent = this.#unparsed;
    // A text that is too large for the server's memory stays as it is.
    if (error instanceof Refusal && [400, 413].includes(error.status)) return;
    isFailing = true;
    await sleep(RETRY_MS);
    if (this.#isFinished) waiting.add(this);
  }

  #show({ settled, open, settled_length: settledLength }, text, isWhole) {
    this.#plain.remove();
    const old = isWhole ? [...this.node.childNodes] : this.#openNodes;
    const settledNodes = build(settled);
    // A block that has not changed keeps its elements, and so its selection and its scroll.
    const nodes = [...settledNodes, ...build(open)].map((node, index) => {
      if (node.isEqualNode(old[index] ?? null)) return old[index];
      if (old[index]) old[index].replaceWith(node);
      else this.node.append(node);
      return node;
    });
    old.slice(nodes.length).forEach((node) => node.remove());
    // An answer that is continued may change its last block, and a whole text does not say where that starts.
    this.#open = isWhole ? text : text.slice(settledLength);
    this.#openNodes = isWhole ? nodes : nodes.slice(settledNodes.length);
    const isHeldBack = this.#isDue() && !this.#isFinished && this.#open.length <= SHORT_BLOCK;
    this.#plain.textContent = isHeldBack ? "" : this.#unparsed;
    const code = !isWhole && this.#open.length > SHORT_BLOCK && nodes.at(-1)?.querySelector(":scope > pre > code");
    (code || this.node).append(this.#plain);
  }
}
