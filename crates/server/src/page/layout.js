// Shows and hides the list of chats and the memory panel. On a narrow screen, one at a time covers the chat.

import { byId } from "./dom.js";
import { browserStore } from "./storage.js";

const PANES = ["chats", "panel"];
/** The same width as in layout.css. */
const narrow = matchMedia("(max-width: 64rem)");

/** The pane that covers the chat on a narrow screen. */
let covering = null;

const isShown = (pane) => (narrow.matches ? pane === covering : !browserStore.get(`hidden:${pane}`));

function draw() {
  for (const pane of PANES) {
    byId(pane).hidden = !isShown(pane);
    byId(`toggle-${pane}`).setAttribute("aria-expanded", isShown(pane));
  }
  document.querySelector("main").inert = narrow.matches && covering !== null;
}

function toggle(pane) {
  if (narrow.matches) covering = isShown(pane) ? null : pane;
  else browserStore.set(`hidden:${pane}`, isShown(pane) ? "yes" : null);
  draw();
}

export function uncoverChat() {
  covering = null;
  draw();
}

export function startLayout() {
  for (const pane of PANES) byId(`toggle-${pane}`).addEventListener("click", () => toggle(pane));
  narrow.addEventListener("change", uncoverChat);
  // A click on the inert chat lands on the body.
  document.body.addEventListener("click", ({ target }) => target === document.body && uncoverChat());
  addEventListener("keydown", ({ key }) => {
    if (key !== "Escape" || !covering || byId("settings").open) return;
    byId(`toggle-${covering}`).focus();
    uncoverChat();
  });
  draw();
}
