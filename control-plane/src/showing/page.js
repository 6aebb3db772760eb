// Everything from the server goes into the page as a text node, and never as markup.
"use strict";

const POLL_MS = 2000;
const CHART_SAMPLES = 90;
const TONES = {
  ok: "good", online: "good", serving: "good",
  degraded: "fair", stopped: "fair", suspended: "fair", drained: "fair", stalled: "fair", opening: "fair",
  unavailable: "bad", offline: "bad", failed: "bad", missing: "bad", blocked: "bad",
};

/** The recent reads and writes of each cluster, by its name. @type {Map<string, object[]>} */
const histories = new Map();
/** @param {string} id */
const byId = (id) => document.getElementById(id);

/** @param {string} tag @param {string} className @param {...(Node|string|number)} children */
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/** @param {string} tag @param {Record<string, string>} attributes @param {...Node} children */
function draw(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.append(...children);
  return element;
}

/** @param {?number} bytes */
function size(bytes) {
  if (bytes === null) return "–";
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

/** @param {?number} micros */
const time = (micros) => (micros === null ? "–" : micros < 1000 ? `${micros} µs` : `${(micros / 1000).toFixed(1)} ms`);
/** @param {number} number */
const count = (number) => number.toLocaleString("en");
/** @param {string} word */
const state = (word) => make("span", TONES[word], word);
/** @param {string} title @param {...(Node|string)} children */
const card = (title, ...children) => make("div", "card", make("h3", "", title), ...children);

/** @param {string} title @param {Node|string|number} value @param {string} note */
const figure = (title, value, note) => card(title, make("div", "figure", value), make("div", "note", note));

/** @param {?number} part @param {number} whole */
function share(part, whole) {
  const bar = Object.assign(make("progress", ""), { max: whole || 1, value: part ?? 0 });
  return make("span", "", bar, `${size(part)} of ${size(whole)}`);
}

/** @param {string} title @param {string[]} columns @param {(Node|string|number)[][]} rows */
function table(title, columns, rows) {
  if (rows.length === 0) return card(title, make("div", "note", "None"));
  /** @param {string} tag @param {(Node|string|number)[]} cells */
  const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
  return card(title, make("table", "", row("th", columns), ...rows.map((cells) => row("td", cells))));
}

/** @param {string} title @param {object[]} history @param {string} field @param {(value: ?number) => string} format */
function chart(title, history, field, format) {
  const top = Math.max(1, ...history.flatMap((sample) => [sample.reads[field], sample.writes[field]]));
  const step = 100 / Math.max(history.length - 1, 1);
  const lines = ["reads", "writes"].map((side) => {
    const points = history.map((sample, index) => `${index * step},${99 - (95 * (sample[side][field] ?? 0)) / top}`);
    return draw("polyline", { class: side, points: points.join(" ") });
  });
  const legend = ["reads", "writes"].map((side) => make("span", side, `${side} ${format(history.at(-1)[side][field])}`));
  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title };
  return card(`${title}, up to ${format(top)}`, draw("svg", frame, ...lines), legend[0], " · ", legend[1]);
}

/** @param {object} cluster */
function section(cluster) {
  const { reads, writes } = cluster;
  const history = [...(histories.get(cluster.name) ?? []), { reads, writes }].slice(-CHART_SAMPLES);
  histories.set(cluster.name, history);
  const online = cluster.nodes.filter((node) => node.state === "online").length;
  const lines = (devices, line) => make("div", "", ...devices.map((device) => make("div", "", line(device))));
  const hidden = cluster.volumeCount - cluster.volumes.length;
  return make("section", "",
    make("h2", "", `Cluster ${cluster.name}`),
    make("div", "row",
      figure("Health", state(cluster.health), `it can lose ${cluster.tolerance} more failure domain(s)`),
      figure("Used", size(cluster.used), `of ${size(cluster.raw)}, with room for ${size(cluster.room)}`),
      figure("Nodes", online, `online, of ${cluster.nodes.length}`),
      figure("Volumes", count(cluster.volumeCount), `${cluster.tasks.length} task(s) under way`)),
    ...(cluster.problems.length ? [card("Problems", lines(cluster.problems, (text) => text))] : []),
    make("div", "row",
      chart("Commands a second", history, "commands", count),
      chart("Bytes a second", history, "bytes", size),
      chart("Mean latency", history, "micros", time)),
    table("Nodes", ["Name", "State", "Domain", "Volumes", "Device", "Its state", "Used"],
      cluster.nodes.map((node) => [
        node.name, state(node.state), node.domain ?? "–", node.volumes,
        lines(node.devices, (device) => device.path),
        lines(node.devices, (device) => state(device.state)),
        lines(node.devices, (device) => share(device.used, device.size)),
      ])),
    table(hidden ? `The busiest volumes (${count(hidden)} more are not shown)` : "Volumes",
      ["Name", "Pool", "State", "Health", "Head", "In use", "Reads a second", "Writes a second"],
      cluster.volumes.map((volume) => [
        volume.name, volume.pool, state(volume.state), state(volume.health), volume.head,
        share(volume.live, volume.size), count(volume.reads.commands), count(volume.writes.commands),
      ])),
    table("Tasks", ["Id", "Kind", "Subject", "Done", "Waits for"],
      cluster.tasks.map((task) => [task.id, task.kind, task.subject, share(task.done, task.total), task.reason ?? "–"])),
    table("Events", ["Time", "What"],
      cluster.events.toReversed().map((event) => [new Date(event.at * 1000).toLocaleString(), event.text])));
}

async function refresh() {
  const token = sessionStorage.getItem("token");
  byId("login").hidden = token !== null;
  if (token === null) return;
  try {
    const headers = { Authorization: `Bearer ${token.replace(/[^ -~]/g, "?")}` };
    const response = await fetch("overview", { headers, signal: AbortSignal.timeout(5 * POLL_MS) });
    if (response.status === 401) {
      sessionStorage.removeItem("token");
      byId("login").hidden = false;
      throw new Error("that is not the token");
    }
    if (!response.ok) throw new Error(await response.text());
    const clusters = await response.json();
    byId("clusters").replaceChildren(...clusters.map(section));
    byId("clusters").className = "";
    byId("notice").textContent = clusters.length ? "" : "There is no cluster yet.";
  } catch (error) {
    byId("clusters").className = "stale";
    byId("notice").textContent = `No news from the control plane: ${error.message}`;
  }
}

async function poll() {
  await refresh();
  setTimeout(poll, POLL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  refresh();
});
// A fragment is never sent to a server. It is taken out of the address bar at once.
if (location.hash.startsWith("#token=")) {
  sessionStorage.setItem("token", location.hash.slice("#token=".length));
  history.replaceState(null, "", location.pathname);
}
poll();
