// Watches the server: whether it answers, which models it has, and its figures.

import { signal } from "./dom.js";
import { Refusal, apiKey, ask } from "./server.js";

const POLL_MS = { busy: 500, idle: 1000, hidden: 10_000 };
const TICK_MS = 1000;

export const server = {
  /** "connecting", "up", "locked" by its key, "silent" if it lets a request wait, or "down". */
  state: "connecting",
  /** The key that a locked server has refused, if one was sent. */
  refusedKey: null,
  models: [],
  /** The last answer of `/stats`, with the `time` at which it came. */
  stats: null,
  /** When a request last came, went, or read or wrote a token. */
  progressTime: Date.now(),
};

/** Emits after each poll, and each second, since figures age while a poll waits. */
export const serverChanged = signal();

let needsModels = true;
let endPause = () => {};

/** The entry of the model that answers a chat which asks for `name`. */
export const modelFor = (name) => server.models.find((model) => model.id === name) ?? server.models[0];

/** Polls at once, and lists the models again. */
export function checkServer() {
  needsModels = true;
  endPause();
}

const progress = (stats) => JSON.stringify([stats?.running, stats?.generated_tokens]);

async function poll() {
  const key = apiKey();
  try {
    const stats = { ...(await ask("stats")), time: Date.now() };
    if (server.state !== "up" || progress(stats) !== progress(server.stats)) server.progressTime = stats.time;
    server.stats = stats;
    if (needsModels) server.models = (await ask("v1/models")).data;
    needsModels = false;
    server.state = "up";
  } catch (error) {
    // The server that answers next may be another.
    needsModels = true;
    server.refusedKey = key;
    if (error instanceof Refusal && error.status === 401) server.state = "locked";
    else server.state = error.name === "AbortError" ? "silent" : "down";
  }
}

export async function startMonitor() {
  setInterval(serverChanged.emit, TICK_MS);
  document.addEventListener("visibilitychange", checkServer);
  for (;;) {
    await poll();
    serverChanged.emit();
    const pace = document.hidden ? "hidden" : server.stats?.running.length ? "busy" : "idle";
    await new Promise((done) => setTimeout((endPause = done), POLL_MS[pace]));
  }
}
