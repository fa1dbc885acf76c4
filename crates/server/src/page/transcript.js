// The thread of the chat on the screen, which scrolls along with an answer unless the reader has scrolled up.

import { leftOutCount, thread } from "./chat.js";
import { answerGrew, leaveOutUpTo } from "./conversation.js";
import { button, byId, element, setChildren, setText } from "./dom.js";
import { draftChanged } from "./drafts.js";
import { chatChanged, current } from "./library.js";
import { AssistantView, UserView } from "./message.js";
import { serverChanged } from "./monitor.js";

/** How near the end, in pixels, counts as at the end. */
const END_MARGIN = 24;
const VIEWS = { user: UserView, assistant: AssistantView };

const scroller = byId("scroller");
const divider = element("p", "divider", "The model is not sent the messages above.");
divider.append(button("Send them again", () => leaveOutUpTo(null)));

/** The views of the thread's messages, by their ids. */
let views = new Map();
let drawn = { open: null, answer: null };
let followsEnd = true;
let lastTop = 0;

function scrollToEnd() {
  followsEnd = true;
  byId("to-end").hidden = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

function draw() {
  const { chat, answer } = current;
  if (drawn.open !== current) views.clear();
  const messages = thread(chat);
  const viewOf = (message) => views.get(message.id) ?? new VIEWS[message.role](message);
  views = new Map(messages.map((message) => [message.id, viewOf(message)]));
  const leftOut = leftOutCount(chat);
  const nodes = [...views.values()].map((view) => view.node);
  if (leftOut) nodes.splice(leftOut, 0, divider);
  setChildren(byId("messages"), nodes);
  // The newest message is the one in sight, so it is the first to have its Markdown parsed.
  for (const [index, message] of [...messages.entries()].reverse()) {
    views.get(message.id).draw(message, { isLeftOut: index < leftOut, isLast: index === messages.length - 1 });
  }

  byId("system-shown").hidden = !chat.settings.system.trim();
  setText(byId("system-shown").querySelector("p"), chat.settings.system);
  if (drawn.open !== current || (answer && answer !== drawn.answer)) scrollToEnd();
  drawn = { open: current, answer };
}

export function startTranscript() {
  chatChanged.on(draw);
  draftChanged.on((name) => name.startsWith(`${current.chat.id}/`) && draw());
  answerGrew.on((message, piece) => current.answer?.message === message && views.get(message.id).grow(piece));
  serverChanged.on(() => views.get(current.answer?.message.id)?.drawStatus());

  scroller.addEventListener("scroll", () => {
    const { scrollHeight, scrollTop, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < END_MARGIN) followsEnd = true;
    else if (scrollTop < lastTop) followsEnd = false;
    lastTop = scrollTop;
    byId("to-end").hidden = followsEnd;
  });
  // What the reader unfolds should stay in sight.
  scroller.addEventListener("click", ({ target }) => {
    const canScroll = scroller.scrollHeight > scroller.clientHeight;
    if (canScroll && !current.answer && target.closest("summary, [aria-pressed]")) followsEnd = false;
  });
  const observer = new ResizeObserver(() => followsEnd && scrollToEnd());
  observer.observe(scroller);
  observer.observe(byId("transcript"));
  byId("to-end").addEventListener("click", () => {
    scrollToEnd();
    scroller.focus();
  });
}
