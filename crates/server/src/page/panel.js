// The memory panel, and the server's state in the header.

import { byId, element, number, setText } from "./dom.js";
import { server, serverChanged } from "./monitor.js";

/** Figures are stale at this age, which is that of a few polls. */
const STALE_MS = 4000;
/** The rate is taken over up to so many polls, since a slow model writes no token in most. */
const RATE_POLLS = 10;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const TIERS = { vram: "VRAM", ram: "RAM", disk: "Disk" };
/** An account belongs to the first group whose pattern it matches. */
const GROUPS = [
  ["weights", /^weights(?! from disk)/],
  ["experts", /^experts/],
  ["context", /^context/],
  ["working", /^(scratch|exchange|weights from disk|pinned staging)/],
  ["other", /./],
];
const STATES = { connecting: "connecting", locked: "locked", silent: "not answering", down: "not answering" };

let drawn = null;
/** The last polls in a row during which an answer was being written. */
let writing = [];

function size(bytes) {
  const power = Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const scaled = bytes / 1024 ** power;
  return `${scaled < 100 ? Number(scaled.toPrecision(3)) : Math.round(scaled)} ${UNITS[power]}`;
}

/** A titled bar of parts, each a group and its share of the whole. */
function gauge(title, figure, parts, ...more) {
  const bar = element("div", "bar");
  for (const { group, share } of parts) bar.appendChild(element("span", group)).style.width = `${100 * share}%`;
  return element("section", "", element("p", "", element("b", "", title), figure), bar, ...more);
}

/** The weights in the model's files are outside the disk's budget, so they add to both what is used and its whole. */
function tier({ name, bytes, budget, accounts }, weightsOnDisk) {
  const inFiles = name === "disk" ? weightsOnDisk : 0;
  const all = [...accounts, ["weights", inFiles]];
  const groupOf = (account) => GROUPS.find(([, pattern]) => pattern.test(account))[0];
  const sum = (group) => all.reduce((total, [account, held]) => total + (groupOf(account) === group ? held : 0), 0);
  const groups = GROUPS.map(([group]) => ({ group, held: sum(group) })).filter(({ held }) => held > 0);
  const legend = element("ul", "", ...groups.map(({ group, held }) => element("li", group, `${group} ${size(held)}`)));
  const whole = Math.max(budget, bytes) + inFiles;
  const parts = groups.map(({ group, held }) => ({ group, share: held / whole }));
  const figure = whole ? `${size(bytes + inFiles)} of ${size(budget + inFiles)}` : "not used";
  return gauge(TIERS[name], figure, parts, legend);
}

function request({ prompt_tokens: total, read, written }) {
  if (read >= total || written) {
    return gauge("Writing", `${number(written)} tokens after ${number(total)}`, [{ group: "context", share: 1 }]);
  }
  return gauge("Reading", `${number(read)} of ${number(total)} tokens`, [{ group: "working", share: read / total }]);
}

/** Only a stretch that was all decoding tells the rate. The last figure stays. */
function drawRate(stats) {
  writing = stats.running.some(({ written }) => written) ? [...writing, stats].slice(-RATE_POLLS) : [];
  const written = writing.length && stats.generated_tokens - writing[0].generated_tokens;
  if (written > 0) setText(byId("speed"), ((1000 * written) / (stats.time - writing[0].time)).toFixed(1));
}

function drawFigures(stats) {
  const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
  drawRate(stats);
  setText(byId("cache"), percent(stats.cache_hit_rate));
  setText(byId("experts"), percent(stats.expert_hit_rate));
  byId("tiers").replaceChildren(...stats.tiers.map((each) => tier(each, stats.weights_on_disk_bytes)));
  const counts = `${stats.running.length} running, ${stats.waiting} waiting`;
  byId("requests").replaceChildren(...stats.running.map(request), counts);
}

function staleness({ stats, state }) {
  if (!stats) return state === "locked" ? "The figures need the API key." : "The server has sent no figures yet.";
  if (state === "up" && (document.hidden || Date.now() - stats.time < STALE_MS)) return "";
  return `These figures are stale. They are from ${new Date(stats.time).toLocaleTimeString()}.`;
}

const activity = ({ asleep, running }) => (asleep ? "asleep" : running.length ? "working" : "ready");

function draw() {
  const { stats } = server;
  if (stats !== drawn) drawFigures((drawn = stats));
  const stale = staleness(server);
  if (stale) writing = [];
  setText(byId("stale"), stale);
  byId("stale").hidden = !stale;
  byId("figures").classList.toggle("stale", Boolean(stale));
  const state = STATES[server.state] ?? (stale ? STATES.silent : activity(stats));
  setText(byId("state").firstChild, state);
  byId("state").dataset.state = state;
}

export function startPanel() {
  serverChanged.on(draw);
}
