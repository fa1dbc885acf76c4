// The text box with its button, and the notices of why no answer comes.

import { contextUse, send } from "./conversation.js";
import { byId, fitHeight, isTouch, setText, submitOnEnter } from "./dom.js";
import { draft, draftChanged, setDraft } from "./drafts.js";
import { chatChanged, current } from "./library.js";
import { server, serverChanged } from "./monitor.js";
import { setNotice } from "./notices.js";

const SERVER_TROUBLE = {
  down: "The server cannot be reached. Check that it runs. The page reconnects by itself.",
  silent: "The server has stopped answering. It may be suspended or cut off. Wait for it, or restart it.",
};

const box = byId("prompt");

export function focusComposer() {
  if (!isTouch()) box.focus();
}

/** A button that goes away, such as Retry, would leave the keyboard's focus nowhere. */
function catchLostFocus() {
  if (document.activeElement === document.body && getSelection().isCollapsed) focusComposer();
}

function drawText() {
  const text = draft(current.chat.id) ?? "";
  if (box.value !== text) box.value = text;
  fitHeight(box);
}

function dismissFault() {
  current.fault = null;
  chatChanged.emit();
}

function drawState() {
  const { answer, fault, chat } = current;
  setText(byId("send"), answer ? "Stop" : "Send");
  setText(byId("context"), contextUse(chat));
  const trouble = SERVER_TROUBLE[server.state] ?? answer?.warning();
  setNotice("server", trouble && { text: trouble, actions: answer ? { "Stop waiting": () => answer.stop() } : {} });
  setNotice("answer", fault && { text: fault.text, actions: { ...fault.actions, Dismiss: dismissFault } });
}

export function startComposer() {
  chatChanged.on(drawText);
  chatChanged.on(drawState);
  serverChanged.on(drawState);
  draftChanged.on((name) => name === current.chat.id && drawText());
  addEventListener("resize", drawText);
  submitOnEnter(box);
  box.addEventListener("input", () => setDraft(current.chat.id, box.value || null));
  box.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && current.answer?.stop());
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  byId("send").addEventListener("click", (event) => {
    // The second half of a double click on Send would be a click on Stop.
    if (event.detail > 1) return event.preventDefault();
    if (!current.answer) return;
    event.preventDefault();
    current.answer.stop();
  });
  chatChanged.on(() => requestAnimationFrame(catchLostFocus));
}
