// Text that has been typed and not sent. It is stored at each key press, and tabs that show one chat share it.
//
// A draft's name is its chat's id, and for the edit of a message also a slash and the message's id.

import { signal } from "./dom.js";
import { setNotice } from "./notices.js";
import { browserStore } from "./storage.js";

const PREFIX = "draft:";

/** Emits the name of the draft that has changed. */
export const draftChanged = signal();

export const draft = (name) => browserStore.get(PREFIX + name);

export function draftNames() {
  return browserStore.keys().filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
}

/** The chat's drafts, each as what follows the id in its name, and its text. */
export function draftsOf(chatId) {
  const names = draftNames().filter((name) => name.split("/")[0] === chatId);
  return names.map((name) => ({ suffix: name.slice(chatId.length), text: draft(name) }));
}

const hasUnsavedDrafts = () => [...browserStore.refused].some(([key, text]) => key.startsWith(PREFIX) && text);

/** Null removes the draft. */
export function setDraft(name, text) {
  browserStore.set(PREFIX + name, text);
  const warning = "The browser's storage is full or blocked, so what you have typed will be lost if this tab closes.";
  setNotice("drafts", hasUnsavedDrafts() && { text: warning });
  draftChanged.emit(name);
}

addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && draftChanged.emit(key.slice(PREFIX.length)));
addEventListener("beforeunload", (event) => hasUnsavedDrafts() && event.preventDefault());
