// Asks for the API key while the server refuses the one that the page has.

import { byId, setText } from "./dom.js";
import { checkServer, server, serverChanged } from "./monitor.js";
import { setApiKey } from "./server.js";

function draw() {
  const form = byId("login");
  const isLocked = server.state === "locked";
  const wasShown = !form.hidden;
  const hadFocus = form.contains(document.activeElement);
  form.hidden = !isLocked;
  const reason = server.refusedKey ? "The server refused this API key." : "This server needs an API key.";
  setText(byId("login-reason"), isLocked ? `${reason} Enter the one that it was started with.` : "");
  // Someone in the middle of a message keeps the focus, or the rest would go into the key.
  if (isLocked && !wasShown && !byId("prompt").value) byId("key").focus();
  if (!isLocked && hadFocus) byId("prompt").focus();
}

export function startLogin() {
  serverChanged.on(draw);
  byId("login").addEventListener("submit", (event) => {
    event.preventDefault();
    setApiKey(byId("key").value.trim(), byId("remember-key").checked);
    checkServer();
  });
}
