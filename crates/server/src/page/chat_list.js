// The list of chats: those that are saved, those that could not be, and new ones that have only a draft.

import { titleFrom, titleOf } from "./chat.js";
import { focusComposer } from "./composer.js";
import { readSummaries, searchChats } from "./database.js";
import { button, byId, element, setChildren, setText } from "./dom.js";
import { draft, draftChanged, draftNames } from "./drafts.js";
import { uncoverChat } from "./layout.js";
import { chatChanged, current, openChats, removeChat, savedChanged, startNewChat } from "./library.js";

let summaries = [];
/** The ids of the chats whose messages have the text that is searched for. */
let matches = new Set();
let rows = new Map();

const searched = () => byId("search").value.trim().toLowerCase();

function entries() {
  const all = new Map(summaries.map((summary) => [summary.id, { ...summary }]));
  for (const { chat, answer, saveError, fault } of openChats) {
    const mark = saveError ? "not saved" : answer ? "writing" : fault ? "failed" : "";
    if (mark) all.set(chat.id, { id: chat.id, title: titleOf(chat), updated: chat.updated, mark });
  }
  for (const id of draftNames().filter((name) => !name.includes("/"))) {
    const entry = all.get(id) ?? { id, updated: Number.MAX_SAFE_INTEGER };
    all.set(id, { ...entry, title: entry.title || titleFrom(draft(id)), mark: entry.mark ?? "draft" });
  }
  return [...all.values()].sort((a, b) => b.updated - a.updated);
}

function backToChat() {
  uncoverChat();
  focusComposer();
}

function newRow(id) {
  const link = Object.assign(element("a", "", element("span"), element("small")), { href: `#${id}` });
  link.addEventListener("click", backToChat);
  return element("li", "", link, button("×", () => removeChat(id).then(backToChat)));
}

function drawRow({ id, title, mark = "" }) {
  const row = rows.get(id) ?? newRow(id);
  const [link, remove] = row.children;
  link.title = title || "New chat";
  link.setAttribute("aria-current", id === current.chat.id && "page");
  setText(link.firstChild, link.title);
  setText(link.lastChild, mark);
  remove.setAttribute("aria-label", `Delete ${link.title}`);
  return row;
}

function draw() {
  const text = searched();
  const listed = entries().filter(({ id, title }) => title.toLowerCase().includes(text) || matches.has(id));
  rows = new Map(listed.map((entry) => [entry.id, drawRow(entry)]));
  setChildren(byId("chat-list"), [...rows.values()]);
  setText(byId("no-chats"), listed.length ? "" : text ? "No chat has this text." : "Chats are saved in this browser.");
  document.title = [titleOf(current.chat), "outcore"].filter(Boolean).join(" · ");
}

// A storage that cannot be read lists nothing. The first save then says why.
async function readList() {
  summaries = await readSummaries().catch(() => []);
  draw();
}

async function search() {
  matches = searched() ? await searchChats(searched()).catch(() => new Set()) : new Set();
  draw();
}

export function startChatList() {
  chatChanged.on(draw);
  draftChanged.on(draw);
  savedChanged.on(readList);
  byId("search").addEventListener("input", search);
  byId("new-chat").addEventListener("click", () => {
    startNewChat();
    backToChat();
  });
  readList();
}
