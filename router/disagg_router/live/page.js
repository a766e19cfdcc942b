// Everything that the router says is put on the page as text, never as markup.

const POLL_MS = 1000;
const SHOWN_REQUESTS = 30;
const SHOWN_FAILURES = 10;
const AFTER_FIRST_TOKEN = ["decode", "migration", "reply"];

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const cell = (...children) => element("td", "", ...children);
const number = (value) => element("td", "number", value?.toLocaleString() ?? "");
const clock = (unixS) => new Date(unixS * 1000).toLocaleTimeString([], { hour12: false });

function badge(value, made = element("span", "badge")) {
  made.textContent = made.dataset.value = value;
  return made;
}

// Each part is [class name, size, words].
function bar(parts, whole) {
  const pieces = parts.map(([name, size, words]) => {
    const piece = Object.assign(element("span", name), { title: `${name}: ${words}` });
    piece.style.width = `${(100 * size) / (whole || 1)}%`;
    return piece;
  });
  return element("div", "bar", ...pieces);
}

function duration(us) {
  if (us === undefined) return "–";
  return us < 1e6 ? `${(us / 1e3).toFixed(us < 1e4 ? 1 : 0)} ms` : `${(us / 1e6).toFixed(2)} s`;
}

function firstTokenUs({ phases, total_us }) {
  if (!phases.decode) return undefined;
  return AFTER_FIRST_TOKEN.reduce((left, name) => left - (phases[name]?.us ?? 0), total_us);
}

function tokenUs({ phases, output_tokens, finish_reasons }) {
  const gaps = output_tokens / finish_reasons?.length - 1;
  return phases.decode && gaps > 0 && gaps < Infinity ? phases.decode.us / gaps : undefined;
}

function spread(values) {
  const sorted = values.filter((value) => value !== undefined).sort((a, b) => a - b);
  return [0.5, 0.99].map((q) => duration(sorted[Math.ceil(q * sorted.length) - 1])).join(" / ");
}

function showFigures(status, requests, tokensPerS) {
  const figures = {
    "Running / waiting": `${status.running} / ${status.waiting}`,
    "Output tokens a second": tokensPerS.toFixed(0),
    "First token, p50 / p99": spread(requests.map(firstTokenUs)),
    "Each further token, p50 / p99": spread(requests.map(tokenUs)),
  };
  const card = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  byId("figures").replaceChildren(...Object.entries(figures).map(card));
}

function workerRow(worker) {
  const ranks = worker.rank_pids.length > 1 ? `${worker.rank_pids.length} ranks` : "";
  const pool = ["held", "cached"].map((name) => [
    name, worker.kv[name], `${worker.kv[name]} of ${worker.kv.total} blocks`,
  ]);
  return element("tr", "",
    cell(worker.role),
    cell(worker.address),
    cell(badge(worker.state), " ", element("span", "quiet", worker.detail)),
    cell([ranks, worker.kernels, worker.transport].filter(Boolean).join(", ")),
    ...[worker.requests, worker.waiting, worker.handoffs].map(number),
    cell(bar(pool, worker.kv.total)),
  );
}

const leg = ({ way, why }) => element("div", "", way, " ", element("span", "quiet", why.replaceAll("_", " ")));

function requestRow(request, longestUs) {
  const phases = Object.entries(request.phases).map(([name, { us }]) => [name, us, duration(us)]);
  return element("tr", "",
    cell(clock(request.arrived_at)),
    Object.assign(cell(request.id.split("-")[1].slice(0, 8)), { title: request.id }),
    Object.assign(cell(badge(request.outcome)), { title: [request.route, request.field, request.reason].join(" ") }),
    cell(...(request.path ?? []).map(leg)),
    ...[request.prompt_tokens, request.cached_tokens, request.output_tokens].map(number),
    ...[firstTokenUs(request), request.total_us].map(duration).map(number),
    cell(bar(phases, longestUs)),
  );
}

function showRequests(requests) {
  const longestUs = Math.max(...requests.map((request) => request.total_us));
  const names = new Set(requests.flatMap((request) => Object.keys(request.phases)));
  byId("legend").replaceChildren(...[...names].flatMap((name) => [element("i", name), name]));
  byId("requests").tBodies[0].replaceChildren(...requests.map((each) => requestRow(each, longestUs)));
}

function showFailures(failures) {
  const row = ({ last_at, route, field, reason, count }) =>
    element("tr", "", ...[clock(last_at), route, field, reason].map((text) => cell(text)), number(count));
  byId("failures").hidden = !failures.length;
  byId("failures").querySelector("tbody").replaceChildren(...failures.map(row));
}

async function get(path) {
  const key = byId("key").value.trim();
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(5 * POLL_MS) });
  if (response.status === 401) {
    byId("key").hidden = false;
    throw new Error("enter one of this router's API keys");
  }
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response;
}

let before;

async function tokenRate() {
  const text = await (await get("metrics")).text();
  const now = { s: performance.now() / 1000, tokens: +text.match(/^disagg_generation_tokens_total (.+)$/m)[1] };
  const rate = before ? Math.max(0, now.tokens - before.tokens) / (now.s - before.s) : 0;
  before = now;
  return rate;
}

async function refresh() {
  const json = async (path) => (await get(path)).json();
  const [status, { requests, failures }, rate] = await Promise.all([json("status"), json("status/requests"), tokenRate()]);
  byId("model").textContent = status.model;
  byId("detail").textContent = status.detail;
  badge(status.state, byId("state"));
  showFigures(status, requests, rate);
  byId("workers").tBodies[0].replaceChildren(...status.workers.map(workerRow));
  showFailures(failures.slice(0, SHOWN_FAILURES));
  showRequests(requests.slice(0, SHOWN_REQUESTS).sort((a, b) => b.arrived_at - a.arrived_at));
}

for (;;) {
  try {
    await refresh();
    document.body.className = "";
  } catch (error) {
    badge("unreachable", byId("state"));
    byId("detail").textContent = error.message;
    document.body.className = "stale";
  }
  await new Promise((wake) => setTimeout(wake, POLL_MS));
}
