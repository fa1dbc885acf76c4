// The saved chats, in IndexedDB. Each has a summary beside it, so that the list is read without the messages.

import { titleOf } from "./chat.js";

const STORES = ["summaries", "chats"];

/** Another tab has saved the chat since this one read it. */
export class Conflict extends Error {}

let connection = null;

function connect() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("outcore", 1);
    request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name, { keyPath: "id" }));
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Gives `work` the stores, and returns its result once the transaction has been committed. */
async function transact(mode, work) {
  try {
    const transaction = (await (connection ??= connect())).transaction(STORES, mode);
    const result = work(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    // A browser closes the connection when the site's data is cleared.
    connection = null;
    throw error;
  }
}

export const readSummaries = async () => (await transact("readonly", ({ summaries }) => summaries.getAll())).result;
export const readChat = async (id) => (await transact("readonly", ({ chats }) => chats.get(id))).result;
export const deleteChat = (id) => transact("readwrite", (stores) => STORES.forEach((name) => stores[name].delete(id)));

/** Saves the chat and raises its revision, unless the saved one is newer. */
export async function writeChat(chat) {
  const revision = chat.revision + 1;
  let isConflict = false;
  await transact("readwrite", ({ summaries, chats }) => {
    summaries.get(chat.id).onsuccess = ({ target: { result: saved } }) => {
      isConflict = saved !== undefined && saved.revision !== chat.revision;
      if (isConflict) return;
      chats.put({ ...chat, revision });
      summaries.put({ id: chat.id, revision, title: titleOf(chat), updated: chat.updated });
    };
  });
  if (isConflict) throw new Conflict();
  chat.revision = revision;
}

/** The ids of the chats with a message that has this lower-case text. */
export function searchChats(text) {
  return transact("readonly", ({ chats }) => {
    const found = new Set();
    chats.openCursor().onsuccess = ({ target: { result: cursor } }) => {
      if (cursor?.value.messages.some(({ content }) => content.toLowerCase().includes(text))) found.add(cursor.key);
      cursor?.continue();
    };
    return found;
  });
}
