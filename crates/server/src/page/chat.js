// One chat's data, and the request that it comes to.
//
// The messages are a tree, so that a retry or an edit adds a version and replaces nothing. The screen and the request
// both come from `thread`, which follows the chosen version of each message.

const ROOT = "root";
const TITLE_CHARACTERS = 80;

/** `crypto.randomUUID` is missing from a page that comes over plain HTTP. */
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** `settings` has the `model`, the `system` prompt, and in `sampling` fields of the request. */
export function newChat(settings, id = newId()) {
  return {
    id,
    /** The number of times that the chat has been saved. */
    revision: 0,
    updated: Date.now(),
    title: "",
    settings: { model: "", system: "", sampling: {}, ...settings },
    messages: [],
    /** The id of the version that follows a message, by that message's id. */
    chosen: {},
    /** The id of the last message that is not sent, to make room in the context. */
    lastLeftOut: null,
  };
}

export const titleFrom = (text) => text.trim().slice(0, TITLE_CHARACTERS).replace(/\s+/g, " ");
export const titleOf = (chat) => chat.title || titleFrom(thread(chat)[0]?.content ?? chat.settings.system);
export const isEmpty = (message) => !message.content && !message.reasoning;
export const versionsOf = (chat, message) => chat.messages.filter((other) => other.parent === message.parent);

export function thread(chat) {
  const followers = new Map();
  for (const message of chat.messages) {
    const isChosen = (it) => it && it.id === chat.chosen[it.parent];
    if (!isChosen(followers.get(message.parent))) followers.set(message.parent, message);
  }
  const found = [];
  for (let next = followers.get(ROOT); next; next = followers.get(next.id)) found.push(next);
  return found;
}

export function choose(chat, message) {
  chat.chosen[message.parent] = message.id;
}

/** Adds a message after the one whose id is `parent`, and chooses it. */
export function addMessage(chat, role, content, parent = thread(chat).at(-1)?.id ?? ROOT) {
  const message = { id: newId(), parent, role, content, reasoning: "" };
  chat.messages.push(message);
  chat.updated = Date.now();
  choose(chat, message);
  return message;
}

export function removeMessage(chat, message) {
  chat.messages = chat.messages.filter((other) => other !== message);
}

/** How many messages at the start of the thread are not sent. */
export const leftOutCount = (chat) => thread(chat).findIndex((message) => message.id === chat.lastLeftOut) + 1;

const sentThread = (chat) => thread(chat).slice(leftOutCount(chat)).filter((message) => !isEmpty(message));

/** The id for `lastLeftOut` that drops about the older half of what is sent, if there is a turn to drop. */
export function halfwayId(chat) {
  const sent = sentThread(chat);
  const length = (messages) => messages.reduce((sum, message) => sum + message.content.length, 0);
  const turns = sent.map((_, index) => index).filter((index) => index > 0 && sent[index].role === "user");
  const cut = turns.find((index) => 2 * length(sent.slice(0, index)) >= length(sent)) ?? turns.at(-1);
  return cut && sent[cut - 1].id;
}

/** The system prompt and these messages, as the API takes them. */
export function apiMessages(chat, messages) {
  const { system } = chat.settings;
  const turn = ({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || undefined });
  return [...(system.trim() ? [{ role: "system", content: system }] : []), ...messages.map(turn)];
}

export const requestOf = (chat, model) => ({
  model,
  messages: apiMessages(chat, sentThread(chat)),
  ...chat.settings.sampling,
});
