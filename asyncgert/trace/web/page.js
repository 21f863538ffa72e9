// The page around the timelines: what is shown, the search, the tooltip and the summary.
// Names only ever reach the document as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const { spans, runs } = data;
for (const column of ["title", "name", "kind", "outcome", "details"]) {
  const { pool, indices } = spans[column];
  const values = column === "details" ? pool.map((text) => JSON.parse(text)) : pool;
  spans[column] = indices.map((index) => values[index]);
}

const view = {
  run: -1, // the one run that is shown, if any
  query: "",
  path: new Set(),
};
const $ = (id) => document.getElementById(id);

function element(tag, children = [], className = "") {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...[children].flat());
  return node;
}

function showTime(us, digits = 4) {
  const [size, unit] = us >= 1e6 ? [1e6, "s"] : us >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return `${Number((us / size).toPrecision(digits))} ${unit}`;
}

// The summary is ASCII, for terminals.
const withMicro = (text) => text.replace(/(?<=\d) us\b/g, " µs");

function isInView(run) {
  while (run !== view.run && run >= 0) run = runs.parent[run];
  return run === view.run;
}

function matches(source, index) {
  const run = source === spans ? runs.title[spans.run[index]] : "";
  return `${source.title[index]}\n${run ?? ""}`.toLowerCase().includes(view.query);
}

function showRun(run) {
  view.run = run;
  view.path = new Set(run < 0 ? data.path : runs.path[run]);
  $("focus").hidden = run < 0;
  if (run >= 0) $("focus").textContent = `${runs.title[run]}, ${showTime(runs.end[run] - runs.start[run])}`;
  $("tip").hidden = true;
  for (const panel of panels) panel.arrange();
}

function search(text) {
  view.query = text.trim().toLowerCase();
  for (const panel of panels) panel.redraw();
}

/** Show the slowest run with that label, or else zoom to the longest span that matches. */
function jump() {
  const longest = (source, test) => {
    const length = (index) => source.end[index] - source.start[index];
    const found = [...source.title.keys()].filter(test);
    return found.length ? found.reduce((a, b) => (length(b) > length(a) ? b : a)) : -1;
  };
  const exact = longest(runs, (run) => runs.title[run].toLowerCase() === view.query);
  const isNamed = (id) => spans.title[id].toLowerCase().includes(view.query);
  const span = longest(spans, (id) => isInView(spans.run[id]) && isNamed(id));
  const run = exact >= 0 || span >= 0 ? exact : longest(runs, (run) => matches(runs, run));
  if (run >= 0) {
    search(($("search").value = ""));
    showRun(run);
  } else {
    for (const panel of panels) panel.reveal(span);
  }
}

function facts(source, index) {
  const [start, end, outcome] = [source.start[index], source.end[index], source.outcome[index]];
  const common = [
    ["time", `${showTime(end - start)}, from ${showTime(start, 7)}`],
    ["outcome", outcome !== "ok" && outcome],
  ];
  if (source === runs) {
    return [["graph", runs.graph[index]], ...common, ["inside", runs.title[runs.parent[index]]]];
  }

  const named = (id) => {
    const run = spans.run[id];
    const isOthers = run >= 0 && run !== spans.run[index];
    return id >= 0 && spans.title[id] + (isOthers ? ` of ${runs.title[run]}` : "");
  };
  const details = Object.entries(spans.details[index]).map(([name, value]) => {
    const isTime = value !== null && (name === "loop_blocked" || name === "released_at");
    return [name.replace("_", " "), isTime ? showTime(value) : [value].flat().join("\n")];
  });
  const [kind, delay] = [spans.kind[index], spans.delay[index]];
  return [
    ["kind", kind + (view.path.has(index) ? ", on the critical path" : "")],
    ["run", runs.title[spans.run[index]]],
    ...common,
    [kind === "kernel" || kind === "key-wait" ? "ready for" : "queued for", delay > 0 && showTime(delay)],
    ["after", named(spans.after[index])],
    ["blocked by", named(spans.blockedBy[index])],
    ...details.filter(([, value]) => value !== named(spans.blockedBy[index])),
  ];
}

function showTip(event, title, rows) {
  const tip = $("tip");
  const cells = rows.flatMap(([name, value]) => (value ? [element("dt", name), element("dd", value)] : []));
  tip.replaceChildren(element("b", title), element("dl", cells));
  tip.hidden = false;
  const beside = (at, size, isAfter) => `${Math.max(4, isAfter ? at + 16 : at - 12 - size)}px`;
  tip.style.left = "0"; // so that its width is not squeezed by where it last was
  tip.style.left = beside(event.clientX, tip.offsetWidth, event.clientX + tip.offsetWidth + 32 < innerWidth);
  tip.style.top = beside(event.clientY, tip.offsetHeight, event.clientY < innerHeight / 2);
}

function summaryTable({ title, names, figures, rows, note }) {
  const line = (tag, texts) => {
    const figure = (text) => element(tag, withMicro(text), "figure");
    return element("tr", texts.map((text, at) => (at < names.length ? element(tag, text) : figure(text))));
  };
  const body = rows.map((cells) => {
    const row = line("td", cells);
    row.onclick = () => {
      search(($("search").value = cells[0].replace(/, (failed|cancelled|unfinished)$/, "")));
      jump();
      scrollTo({ top: 0 });
    };
    return row;
  });
  const head = line("th", [...names, ...figures]);
  const table = element("table", [element("thead", head), element("tbody", body)]);
  return element("section", [element("h2", title), table, element("p", withMicro(note))]);
}

const panels = [
  ["wall", "Host"],
  ["virtual", data.devices.length > 1 ? "Devices" : "Device"],
]
  .filter(([clock]) => data.tracks.some((track) => track.clock === clock))
  .map(([clock, title]) => new Panel(clock, title));

$("headline").textContent = withMicro(data.summary.headline);
$("findings").append(...data.summary.findings.map((text) => element("pre", text)));
$("tables").append(...data.summary.tables.map(summaryTable));
$("focus").onclick = () => showRun(-1);
$("search").oninput = (event) => search(event.target.value);
$("search").onkeydown = (event) => void (event.key === "Enter" && view.query && jump());
addEventListener("keydown", (event) => event.key === "Escape" && showRun(-1));
showRun(-1);
