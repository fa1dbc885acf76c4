// The messages above the text box, each with its ways on.

import { button, byId, element } from "./dom.js";

const shown = new Map();

/**
 * Shows `notice` in place of the last one about this `subject`, or removes that one if `notice` is false. A notice has
 * a `text`, and may have `actions`, which are functions by their labels. It is a fault unless it `isCalm`.
 */
export function setNotice(subject, notice) {
  const last = shown.get(subject);
  if (!notice) {
    last?.node.remove();
    return void shown.delete(subject);
  }
  const { text, actions = {}, isCalm } = notice;
  const labels = Object.keys(actions);
  const words = [text, ...labels].join("\n");
  if (last?.words === words) return void (last.actions = actions);

  const act = (label) => () => shown.get(subject).actions[label]();
  const message = element("p", "", text);
  message.setAttribute("role", "alert");
  const buttons = labels.map((label) => button(label, act(label), { className: "" }));
  const node = element("div", isCalm ? "notice calm" : "notice", message);
  if (buttons.length) node.append(element("div", "buttons", ...buttons));
  if (last) last.node.replaceWith(node);
  else byId("notices").append(node);
  shown.set(subject, { words, actions, node });
}

/** Shows a notice that stays until one of its actions is taken, or it is dismissed. */
export function tell(subject, text, actions = {}) {
  const closing = ([label, action]) => [label, () => (setNotice(subject, false), action())];
  const all = Object.entries({ ...actions, Dismiss() {} }).map(closing);
  setNotice(subject, { text, actions: Object.fromEntries(all), isCalm: true });
}
