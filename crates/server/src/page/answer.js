// One answer, from its request to its end, and what can be said while it keeps someone waiting.

import { number } from "./dom.js";
import { server } from "./monitor.js";
import { Refusal, call, events } from "./server.js";

/** A stream has a ping every 5 seconds, unless the server was told otherwise. */
const SILENT_STREAM_MS = 60_000;
/** A step of a long prompt can take longer on a slow device, so the page only warns, and never gives up. */
const STALLED_MS = 60_000;

export class Answer {
  #controller = new AbortController();
  #bytesTime = Date.now();
  #textTime = Date.now();
  #firstTextTime = null;

  /** Streams the answer to `request` into `message`. `onText` gets each new piece of `content` and `reasoning`. */
  constructor(message, request, onText) {
    this.message = message;
    /** The promise of the error that ended the answer, or of null. */
    this.ended = this.#read(request, onText).then(
      () => null,
      (error) => {
        // Only the usage follows the reason for an answer's end.
        if (message.ending) return null;
        const isStopped = this.#controller.signal.aborted;
        message.ending = isStopped ? "stopped" : "failed";
        this.#controller.abort();
        return isStopped ? null : error;
      },
    );
  }

  get hasText() {
    return this.#firstTextTime !== null;
  }

  stop() {
    this.#controller.abort();
    return this.ended;
  }

  async #read(request, onText) {
    const { message } = this;
    Object.assign(message, { ending: null, usage: null });
    const body = { ...request, stream: true, stream_options: { include_usage: true } };
    const response = await call("v1/chat/completions", body, this.#controller.signal);
    for await (const { error, model, choices, usage } of events(response, () => (this.#bytesTime = Date.now()))) {
      if (error) throw new Refusal(error);
      message.model = model;
      message.ending ??= choices[0]?.finish_reason;
      if (usage) message.usage = this.#usage(usage);
      const piece = { content: choices[0]?.delta.content ?? "", reasoning: choices[0]?.delta.reasoning_content ?? "" };
      if (!piece.content && !piece.reasoning) continue;
      this.#textTime = Date.now();
      this.#firstTextTime ??= this.#textTime;
      message.content += piece.content;
      message.reasoning += piece.reasoning;
      onText(piece);
    }
    if (!message.ending) throw new Error("the stream ended before the answer did");
  }

  #usage({ prompt_tokens: read, completion_tokens: written, prompt_tokens_details: details }) {
    const seconds = this.hasText ? (this.#textTime - this.#firstTextTime) / 1000 : 0;
    return { read, written, cached: details?.cached_tokens ?? 0, rate: seconds > 0 ? (written - 1) / seconds : null };
  }

  /** What the server is doing, for an answer that has no text yet. */
  activity() {
    const { running = [], waiting = 0, asleep = false } = server.state === "up" ? server.stats : {};
    if (asleep) return "Waking the model…";
    if (waiting || running.length > 1) return `The server has ${running.length} running and ${waiting} waiting…`;
    const [only] = running;
    if (!only || only.read >= only.prompt_tokens) return "Waiting for the model…";
    return `Reading the prompt: ${number(only.read)} of ${number(only.prompt_tokens)} tokens…`;
  }

  /** A warning if the answer seems to hang. A prompt whose reading moves on is no hang, however long it takes. */
  warning() {
    const now = Date.now();
    if (server.state !== "up") return null;
    if (now - this.#bytesTime > SILENT_STREAM_MS) {
      return "The server answers, but this answer's connection has been silent for a minute. Wait, or stop and retry.";
    }
    if (now - Math.max(this.#textTime, server.progressTime) > STALLED_MS) {
      return (
        "The server answers, but the model has not moved on for a minute. One step can take so long on a slow " +
        "device. Wait, or stop and restart the server."
      );
    }
    return null;
  }
}
