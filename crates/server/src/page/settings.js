// The choice of model, and the dialog with a chat's settings. Each change applies as it is typed.

import { requestOf, titleOf } from "./chat.js";
import { modelName } from "./conversation.js";
import { byId, setText } from "./dom.js";
import { draft } from "./drafts.js";
import { changeSettings, chatChanged, commit, current, downloadChat } from "./library.js";
import { server, serverChanged } from "./monitor.js";
import { setNotice } from "./notices.js";
import { ask } from "./server.js";

const fields = [...byId("sampling").elements];
const firstPlaceholders = new Map(fields.map((field) => [field, field.placeholder || "default"]));

/** The chat that the dialog's fields were filled from, which another tab's save replaces. */
let filledFrom = null;
/** The list of models and the name that `/props` was last asked for. */
let described = {};

async function describe(model) {
  described = { models: server.models, model };
  const props = await ask(`props?model=${encodeURIComponent(model)}`).catch(() => null);
  if (described.model !== model) return;
  setText(byId("device"), props?.device ?? "–");
  const defaults = props?.default_generation_settings?.params ?? {};
  for (const field of fields) field.placeholder = defaults[field.name] ?? firstPlaceholders.get(field);
}

function drawModels() {
  const list = byId("model");
  const names = server.models.map((model) => model.id);
  const wanted = current.chat.settings.model;
  const model = modelName(current.chat);
  list.hidden = !names.length;
  if (names.join("\n") !== [...list.options].map((option) => option.value).join("\n")) {
    list.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  if (list.value !== model) list.value = model;
  const isReplaced = wanted && wanted !== model && current.chat.messages.length > 0;
  const text = `The server does not have this chat's model, ${wanted}. Answers now come from ${model}.`;
  setNotice("model", isReplaced && { text, actions: { OK: () => changeSettings({ model }) }, isCalm: true });
  if (names.length && (described.models !== server.models || described.model !== model)) describe(model);
}

function fill() {
  const { chat } = current;
  filledFrom = chat;
  byId("system").value = chat.settings.system;
  Object.assign(byId("title"), { value: chat.title, placeholder: titleOf(chat) });
  for (const field of fields) field.value = chat.settings.sampling[field.name] ?? "";
}

function changeSampling({ target: field }) {
  if (!field.checkValidity()) return;
  const sampling = { ...current.chat.settings.sampling };
  if (field.value === "") delete sampling[field.name];
  else sampling[field.name] = field.type === "number" ? field.valueAsNumber : field.value;
  changeSettings({ sampling });
}

/** Shows the prompt that sending the text in the box would make. */
async function drawExactPrompt() {
  if (!byId("settings").open || !byId("exact-prompt").open) return;
  const { chat } = current;
  const request = requestOf(chat, modelName(chat));
  request.messages.push({ role: "user", content: draft(chat.id) ?? "" });
  const shown = await ask("apply-template", request).then(
    ({ prompt }) => prompt,
    (error) => `The server could not make the prompt: ${error.message}`,
  );
  setText(byId("exact-prompt").querySelector("pre"), shown);
}

export function startSettings() {
  serverChanged.on(drawModels);
  chatChanged.on(drawModels);
  chatChanged.on(() => filledFrom !== current.chat && fill());
  byId("model").addEventListener("change", ({ target }) => changeSettings({ model: target.value }));
  byId("system").addEventListener("input", ({ target }) => changeSettings({ system: target.value }));
  byId("sampling").addEventListener("input", changeSampling);
  byId("title").addEventListener("input", ({ target }) => {
    current.chat.title = target.value.trim();
    commit(current);
  });
  byId("download").addEventListener("click", () => downloadChat(current.chat));
  byId("exact-prompt").addEventListener("toggle", drawExactPrompt);
  byId("settings").addEventListener("change", drawExactPrompt);
  // Escape would drop a number that is out of range with no word.
  byId("settings").addEventListener("cancel", (event) => fields[0].form.reportValidity() || event.preventDefault());
  byId("open-settings").addEventListener("click", () => {
    fill();
    byId("settings").showModal();
    drawExactPrompt();
  });
}
