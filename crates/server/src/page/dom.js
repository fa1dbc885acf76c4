// Small helpers that the other scripts share.

const COPIED_MS = 1500;

export const byId = (id) => document.getElementById(id);
export const sleep = (ms) => new Promise((done) => setTimeout(done, ms));
export const number = (count) => count.toLocaleString("en");
/** Whether the keyboard is on the screen, where Enter is the only way to a new line and focus covers half the page. */
export const isTouch = () => matchMedia("(pointer: coarse)").matches;

/** A list of listeners. */
export function signal() {
  const listeners = [];
  return {
    on: (listener) => listeners.push(listener),
    emit: (...values) => listeners.forEach((listener) => listener(...values)),
  };
}

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function button(text, onclick, { className = "quiet", label } = {}) {
  const made = Object.assign(element("button", className, text), { type: "button", onclick });
  if (label) made.setAttribute("aria-label", label);
  return made;
}

/** Leaves the same text alone, so that it stays selected and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Moves no node that is in its place already, since a node that moves loses the focus. */
export function setChildren(parent, nodes) {
  const kept = new Set(nodes);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

/** Gives a text box the height of its text. */
export function fitHeight(box) {
  // If the form shrank while the box is measured, the chat would scroll.
  box.form.style.minHeight = `${box.form.offsetHeight}px`;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
  box.form.style.minHeight = "";
}

export function submitOnEnter(box) {
  box.addEventListener("keydown", (event) => {
    // Safari ends a composition before it tells of the Enter that ended it, which then has this code.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    if (isTouch() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that comes over plain HTTP from another machine, as on a phone, has no `navigator.clipboard`.
  const focused = document.activeElement;
  const box = Object.assign(element("textarea", "unseen"), { value: text, readOnly: true });
  document.body.append(box);
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  focused.focus();
  if (!isCopied) throw new Error("the browser refused to copy");
}

export function copyButton(text) {
  const made = button("Copy", async () => {
    made.textContent = await copy(text()).then(() => "Copied", () => "Not copied");
    await sleep(COPIED_MS);
    made.textContent = "Copy";
  });
  return made;
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  Object.assign(element("a"), { href, download: name }).click();
}
