// The chats that this tab has open, and keeping them in step with the database and with other tabs.
//
// The address's fragment is the id of the chat on the screen. Other chats stay open while they are being answered, or
// hold something that has not been saved.

import { apiMessages, newChat, newId, thread, titleOf } from "./chat.js";
import { Conflict, deleteChat, readChat, writeChat } from "./database.js";
import { download, signal } from "./dom.js";
import { draftsOf, setDraft } from "./drafts.js";
import { setNotice, tell } from "./notices.js";
import { browserStore } from "./storage.js";

/** Emits when the chat on the screen is another, or has changed by more than the growth of an answer. */
export const chatChanged = signal();
/** Emits when the saved chats have changed. */
export const savedChanged = signal();

const otherTabs = new BroadcastChannel("chats");
const lastSettings = () => JSON.parse(browserStore.get("settings"));

class OpenChat {
  /** The `Answer` that is being written. */
  answer = null;
  /** The notice of why the last answer failed. */
  fault = null;
  hasChanges = false;
  /** The promise of the save that is under way. */
  saving = null;
  /** Why the last save failed. */
  saveError = null;
  isDeleted = false;

  constructor(chat) {
    this.chat = chat;
  }

  get isBusy() {
    return Boolean(this.answer || this.hasChanges || this.saving);
  }
}

/** The chat on the screen. */
export let current = new OpenChat(newChat(lastSettings()));
export const openChats = new Set([current]);

const openChatOf = (id) => [...openChats].find((open) => open.chat.id === id);

function show(open) {
  for (const other of openChats) if (!other.isBusy && !other.fault) openChats.delete(other);
  openChats.add((current = open));
  chatChanged.emit();
}

export function startNewChat() {
  const open = new OpenChat(newChat(lastSettings()));
  history.pushState(null, "", `#${open.chat.id}`);
  show(open);
}

async function followAddress() {
  const id = location.hash.slice(1);
  if (!/^\w+$/.test(id)) return history.replaceState(null, "", `#${current.chat.id}`);
  const chat = await readChat(id).catch(() => {
    tell("reading", "The browser's storage is blocked or damaged, so no saved chat could be read.");
  });
  if (location.hash !== `#${id}`) return;
  show(openChatOf(id) ?? new OpenChat(chat ?? newChat(lastSettings(), id)));
}

/** Downloads the thread in the form that `outcore run --messages` reads. */
export function downloadChat(chat) {
  download(`${titleOf(chat) || "chat"}.json`, JSON.stringify(apiMessages(chat, thread(chat)), null, 2));
}

function saveFailedAgain() {
  for (const open of openChats) if (open.saveError) save(open);
}

function showSaveErrors() {
  const failed = [current, ...openChats].find((open) => open.saveError);
  if (!failed) return setNotice("saving", false);
  const isFull = failed.saveError.name === "QuotaExceededError";
  const cause = isFull ? "is full. Delete some chats, or download this one" : "is blocked or damaged. Download it";
  const title = titleOf(failed.chat) || "New chat";
  setNotice("saving", {
    text: `“${title}” is not saved, because the browser's storage ${cause} to keep it.`,
    actions: { Download: () => downloadChat(failed.chat), "Save again": saveFailedAgain },
  });
}

/** Two tabs have changed one chat. This tab's goes on under a new id, so that both are kept. */
function fork(open) {
  const { chat } = open;
  const drafts = draftsOf(chat.id);
  Object.assign(chat, { id: newId(), revision: 0, title: `${titleOf(chat)} (copy)` });
  for (const { suffix, text } of drafts) setDraft(chat.id + suffix, text);
  if (open === current) history.replaceState(null, "", `#${chat.id}`);
  tell("conflict", `Another tab changed this chat too. Both are kept, and this tab's is now “${chat.title}”.`);
  chatChanged.emit();
}

async function writeChanges(open) {
  while (open.hasChanges && !open.isDeleted) {
    open.hasChanges = false;
    try {
      await writeChat(open.chat);
      open.saveError = null;
      otherTabs.postMessage(open.chat.id);
    } catch (error) {
      open.hasChanges = true;
      if (error instanceof Conflict) fork(open);
      else return void (open.saveError = error ?? new Error("the transaction was aborted"));
    }
  }
}

export function save(open) {
  open.hasChanges = true;
  open.saving ??= writeChanges(open).then(() => {
    open.saving = null;
    showSaveErrors();
    savedChanged.emit();
  });
}

/** Saves a chat that has been changed, and draws it. */
export function commit(open) {
  save(open);
  chatChanged.emit();
}

/** Changes the settings of the chat on the screen, and of new chats. */
export function changeSettings(changes) {
  const { chat } = current;
  Object.assign(chat.settings, changes);
  browserStore.set("settings", JSON.stringify(chat.settings));
  // A new chat is not worth a place in the list until something has been typed into it.
  if (chat.revision || chat.messages.length || "system" in changes) save(current);
  chatChanged.emit();
}

export async function removeChat(id) {
  const open = openChatOf(id);
  if (open) {
    open.isDeleted = true;
    await open.answer?.stop();
    await open.saving;
  }
  const chat = open?.chat ?? (await readChat(id).catch(() => null));
  const drafts = draftsOf(id);
  try {
    await deleteChat(id);
  } catch {
    if (open) open.isDeleted = false;
    if (chat?.revision) return tell("deleted", "The browser's storage refused to delete the chat.");
  }
  for (const { suffix } of drafts) setDraft(id + suffix, null);
  openChats.delete(open);
  if (open === current) startNewChat();
  otherTabs.postMessage(id);
  savedChanged.emit();
  showSaveErrors();
  saveFailedAgain();
  tell("deleted", "The chat was deleted.", { Undo: () => restore(chat ?? newChat(lastSettings(), id), drafts) });
}

function restore(chat, drafts) {
  for (const { suffix, text } of drafts) setDraft(chat.id + suffix, text);
  history.pushState(null, "", `#${chat.id}`);
  show(new OpenChat(chat));
  save(current);
}

/** Takes over what another tab has saved. If this tab has changes too, its next save finds the conflict. */
async function followOtherTab(id) {
  savedChanged.emit();
  const open = openChatOf(id);
  if (!open) return;
  const chat = await readChat(id);
  if (open.isBusy) return;
  if (chat && chat.revision > open.chat.revision) {
    open.chat = chat;
    open.fault = null;
    chatChanged.emit();
  } else if (!chat && open === current) {
    tell("deleted", "This chat was deleted in another tab.", { "Keep it": () => save(open) });
  }
}

export function startLibrary() {
  otherTabs.onmessage = ({ data: id }) => followOtherTab(id);
  addEventListener("hashchange", followAddress);
  addEventListener("beforeunload", (event) => {
    const busy = [...openChats].filter((open) => open.isBusy);
    busy.forEach(save);
    if (busy.some((open) => open.answer || open.saveError)) event.preventDefault();
  });
  // A phone may end a hidden tab with no further event.
  document.addEventListener("visibilitychange", () => openChats.forEach((open) => open.isBusy && save(open)));
  chatChanged.emit();
  followAddress();
}
