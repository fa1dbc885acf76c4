// Requests to the server, with its key.

import { browserStore, tabStore } from "./storage.js";

/** How long a request that needs no model may take. */
const TIMEOUT_MS = 10_000;

/** The server's refusal. One that comes within a stream has no status. */
export class Refusal extends Error {
  constructor({ message, code }, status) {
    super(message);
    this.code = code;
    this.status = status;
  }
}

export const apiKey = () => tabStore.get("key") ?? browserStore.get("key");

export function setApiKey(key, isRemembered) {
  tabStore.set("key", key);
  browserStore.set("key", isRemembered ? key : null);
}

/** Posts the `body`, if there is one. */
export async function call(path, body, signal) {
  const headers = { "content-type": "application/json" };
  // A header's characters are bytes.
  if (apiKey()) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey()))}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  // A proxy's refusal is not in the server's form.
  const answer = await response.json().catch(() => null);
  const error = answer?.error?.message ? answer.error : { message: `status ${response.status} ${response.statusText}` };
  throw new Refusal(error, response.status);
}

/** The JSON that the server answers with. If it takes too long, this fails with an `AbortError`. */
export async function ask(path, body) {
  const controller = new AbortController();
  const timer = setTimeout(() => controller.abort(), TIMEOUT_MS);
  try {
    return await (await call(path, body, controller.signal)).json();
  } finally {
    clearTimeout(timer);
  }
}

/** The JSON of each server-sent event. `onBytes` hears of all that arrives, pings too. */
export async function* events(response, onBytes) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    onBytes();
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}
