// All text from the server or the model goes into text nodes, and never into markup.

const POLL_MS = 500;
const TIERS = { vram: "VRAM", ram: "RAM", disk: "Disk" };
const GROUPS = [
  ["weights", /^weights/],
  ["experts", /^experts/],
  ["context", /^context/],
  ["working", /^(scratch|exchange)/],
  ["other", /./],
];

const byId = (id) => document.getElementById(id);
let conversation = [];
let answering = null;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  byId("login").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

async function ask(content) {
  const [log, messages] = [byId("messages"), conversation];
  const [reasoning, text] = [element("p", ""), element("p", "text")];
  const thoughts = element("details", "", element("summary", "", "Reasoning"), reasoning);
  thoughts.hidden = true;
  const reply = element("article", "assistant", thoughts, text);
  log.append(element("article", "user", content), reply);
  log.scrollTop = log.scrollHeight;
  messages.push({ role: "user", content });
  answering = new AbortController();
  byId("send").textContent = "Stop";
  try {
    const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: answering.signal });
    let ending = "";
    for await (const { error, choices, usage } of events(response)) {
      if (error) throw new Error(error.message);
      const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      const delta = choices[0]?.delta ?? {};
      text.append(delta.content ?? "");
      reasoning.append(delta.reasoning_content ?? "");
      thoughts.hidden &&= !delta.reasoning_content;
      if (choices[0]?.finish_reason === "length") ending = ", cut short at the limit";
      if (usage) {
        const read = `read ${usage.prompt_tokens} tokens (${usage.prompt_tokens_details.cached_tokens} cached)`;
        reply.append(element("small", "", `${read}, wrote ${usage.completion_tokens}${ending}`));
      }
      if (follows) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") reply.append(element("p", "fault", error.message));
  }
  // A message that got no answer is no part of the conversation.
  if (text.textContent) messages.push({ role: "assistant", content: text.textContent });
  else messages.pop();
  answering = null;
  byId("send").textContent = "Send";
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** A titled bar of parts, each a class and its share of the whole. */
function gauge(title, figure, parts, ...more) {
  const bar = element("div", "bar");
  for (const [className, share] of parts) bar.appendChild(element("span", className)).style.width = `${100 * share}%`;
  return element("section", "", element("p", "", element("b", "", title), figure), bar, ...more);
}

function tier({ name, bytes, budget, accounts }, weightsOnDisk) {
  const groupOf = (account) => GROUPS.find(([, pattern]) => pattern.test(account))[0];
  const sum = (group) => accounts.reduce((all, [account, held]) => all + (groupOf(account) === group ? held : 0), 0);
  const groups = GROUPS.map(([group]) => [group, sum(group)]).filter(([, held]) => held > 0);
  const legend = element("ul", "", ...groups.map(([group, held]) => element("li", group, `${group} ${size(held)}`)));
  if (name === "disk" && weightsOnDisk) {
    legend.append(element("li", "weights", `weights in their files ${size(weightsOnDisk)}`));
  }
  const parts = groups.map(([group, held]) => [group, held / Math.max(budget, bytes)]);
  return gauge(TIERS[name], budget ? `${size(bytes)} of ${size(budget)}` : "not used", parts, legend);
}

function request({ prompt_tokens: total, read, written }) {
  if (read < total) return gauge("Reading", `${read} of ${total} tokens`, [["working", read / total]]);
  return gauge("Writing", `${written} tokens after ${total}`, [["context", 1]]);
}

const writes = (stats) => stats.running.some((each) => each.written);

function draw(now, before) {
  const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
  const written = now.generated_tokens - before.generated_tokens;
  // Only a stretch that was all decoding tells the speed. The last figure stays.
  if (written > 0 && writes(now)) {
    byId("speed").textContent = ((1000 * written) / (now.time - before.time)).toFixed(1);
  }
  byId("cache").textContent = percent(now.cache_hit_rate);
  byId("experts").textContent = percent(now.expert_hit_rate);
  byId("state").textContent = now.asleep ? "asleep" : now.running.length ? "working" : "ready";
  byId("tiers").replaceChildren(...now.tiers.map((each) => tier(each, now.weights_on_disk_bytes)));
  const counts = `${now.running.length} running, ${now.waiting} waiting`;
  byId("requests").replaceChildren(...now.running.map(request), counts);
}

async function watch() {
  for (let seen = []; ; await new Promise((done) => setTimeout(done, POLL_MS))) {
    try {
      if (!seen.length) {
        const { model_alias, device, default_generation_settings: defaults } = await (await call("props")).json();
        byId("model").textContent = `${model_alias} · ${device} · context of ${defaults.n_ctx} tokens`;
      }
      const now = { ...(await (await call("stats")).json()), time: performance.now() };
      // A slow model needs a longer stretch.
      seen = [...(seen.length && writes(seen.at(-1)) ? seen.slice(-9).filter(writes) : []), now];
      draw(now, seen[0]);
    } catch {
      seen = [];
      byId("state").textContent = byId("login").hidden ? "not answering" : "locked";
    }
  }
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  const content = byId("prompt").value.trim();
  byId("prompt").value = "";
  if (content) ask(content);
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) byId("ask").requestSubmit();
});
byId("clear").addEventListener("click", () => {
  answering?.abort();
  conversation = [];
  byId("messages").replaceChildren();
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
});
watch();
