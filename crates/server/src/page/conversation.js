// What can be done with the chat on the screen: send, retry, edit and continue, and what follows when that fails.

import { Answer } from "./answer.js";
import { addMessage, choose, halfwayId, isEmpty, removeMessage, requestOf, thread } from "./chat.js";
import { number, signal } from "./dom.js";
import { draft, setDraft } from "./drafts.js";
import { commit, current, save, startNewChat } from "./library.js";
import { checkServer, modelFor } from "./monitor.js";
import { Refusal } from "./server.js";

/** An answer is saved at most so often, and only once it has grown by this share, which keeps the cost linear. */
const SAVE_MS = 1000;
const SAVE_GROWTH = 1 / 32;

/** Emits a message and its new piece. */
export const answerGrew = signal();

export const modelName = (chat) => modelFor(chat.settings.model)?.id ?? chat.settings.model;

/** Sends the text in the box. If no answer comes, the message goes back there. */
export function send() {
  const { chat } = current;
  const text = draft(chat.id);
  if (current.answer || !text?.trim()) return;
  const question = addMessage(chat, "user", text);
  setDraft(chat.id, null);
  const takeBack = () => {
    removeMessage(chat, question);
    setDraft(chat.id, [text, draft(chat.id)].filter(Boolean).join("\n\n"));
  };
  write(addMessage(chat, "assistant", ""), { takeBack, again: send });
}

/** Adds another version of an answer, or answers a message of the user's that has none. */
export function retry(message) {
  if (current.answer) return;
  const { chat } = current;
  const question = message.role === "user" ? message.id : message.parent;
  const chosen = { ...chat.chosen };
  const takeBack = () => (chat.chosen = chosen);
  write(addMessage(chat, "assistant", "", question), { takeBack, again: () => retry(message) });
}

export function edit(message, text) {
  retry(addMessage(current.chat, "user", text, message.parent));
}

/** Goes on with the last answer, which was cut short. */
export function resume(message) {
  if (current.answer) return;
  const { ending, usage } = message;
  const takeBack = () => Object.assign(message, { ending, usage });
  write(message, { takeBack, again: () => resume(message) });
}

export function showVersion(message) {
  choose(current.chat, message);
  current.fault = null;
  commit(current);
}

export function leaveOutUpTo(id) {
  current.chat.lastLeftOut = id;
  commit(current);
}

function savesAsItGrows(open, message) {
  let saved = { time: 0, length: 0 };
  return (piece) => {
    answerGrew.emit(message, piece);
    const now = { time: Date.now(), length: message.content.length + message.reasoning.length };
    if (now.time - saved.time < SAVE_MS || now.length < saved.length * (1 + SAVE_GROWTH)) return;
    saved = now;
    save(open);
  };
}

/**
 * Has the model write `message`, which ends the thread. If no text comes, `takeBack` undoes what led to it, and
 * `again` does that once more.
 */
async function write(message, { takeBack, again }) {
  const open = current;
  const { chat } = open;
  chat.settings.model ||= modelName(chat);
  const request = { ...requestOf(chat, modelName(chat)), ...(message.content && { continue_final_message: true }) };
  const answer = new Answer(message, request, savesAsItGrows(open, message));
  Object.assign(open, { answer, fault: null });
  commit(open);

  const error = await answer.ended;
  const halfway = halfwayId(chat);
  const isCutByContext = fillsContext(chat, message);
  if (!answer.hasText && (error || message.ending === "stopped")) {
    if (isEmpty(message)) removeMessage(chat, message);
    takeBack();
  } else {
    again = () => (message.content ? resume : retry)(message);
  }
  open.answer = null;
  if (isCutByContext || error?.code === "context_length_exceeded") open.fault = fullContext(chat, halfway, again);
  else if (error) open.fault = { text: explain(error, answer.hasText), actions: { "Try again": again } };
  if (error) checkServer();
  commit(open);
}

const contextOf = (chat) => modelFor(chat.settings.model)?.context_length;

function fillsContext(chat, { ending, usage }) {
  return ending === "length" && usage && usage.read + usage.written >= contextOf(chat);
}

/** How much of the context the last answer had filled, in words. */
export function contextUse(chat) {
  const usage = thread(chat).findLast((message) => message.usage)?.usage;
  const context = contextOf(chat);
  if (!usage || !context) return "";
  return `${number(Math.min(usage.read + usage.written, context))} of ${number(context)} tokens`;
}

function fullContext(chat, halfway, again) {
  const size = contextOf(chat) ? ` of ${number(contextOf(chat))} tokens` : "";
  const cause = `The model's context${size} is full.`;
  if (!halfway) return { text: `${cause} Shorten the message, or start the server with a larger --ctx-size.` };
  const leaveOut = () => {
    chat.lastLeftOut = halfway;
    current.fault = null;
    commit(current);
    again();
  };
  const moveOn = () => {
    const text = draft(chat.id);
    current.fault = null;
    startNewChat();
    setDraft(current.chat.id, text);
    setDraft(chat.id, null);
  };
  return {
    text: `${cause} Shorten the message, make room, or start the server with a larger --ctx-size.`,
    actions: { "Leave out the oldest messages": leaveOut, "Go on in a new chat": moveOn },
  };
}

function explain(error, hasText) {
  const outcome = hasText ? "The answer was cut off" : "No answer came";
  if (!(error instanceof Refusal)) return `${outcome}: the connection to the server failed.`;
  return error.status === 401 ? `${outcome}: the API key was missing or wrong.` : `${outcome}: ${error.message}.`;
}
