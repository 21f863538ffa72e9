// The trace, as page.py packed it. Spans and runs are drawn, found and described alike, so both are *items*:
// an item is a number, the spans come first, and -1 is none. `items.title[item]` is an item's title.

const data = JSON.parse(document.getElementById("data").textContent);
const SPAN_COUNT = data.spans.start.length;
const runItem = (place) => (place < 0 ? -1 : SPAN_COUNT + place);
const isRun = (item) => item >= SPAN_COUNT;
const runPlace = (run) => (run < 0 ? -1 : run - SPAN_COUNT);

const RUNS_TRACK = { name: "runs", clock: "wall", lanes: data.runLanes.map((lane) => lane.map(runItem)) };
const tracks = [RUNS_TRACK, ...data.tracks];

const items = (() => {
  const { spans, runs } = data;
  const unpooled = ({ pool, indices }, parse = String) => {
    const values = pool.map((text) => parse(text));
    return indices.map((index) => values[index]);
  };
  const track = new Array(SPAN_COUNT + runs.start.length);
  for (const each of tracks) for (const lane of each.lanes) for (const item of lane) track[item] = each;
  return {
    title: unpooled(spans.title).concat(unpooled(runs.title)),
    kind: unpooled(spans.kind).concat(runs.start.map(() => "run")),
    outcome: unpooled(spans.outcome).concat(unpooled(runs.outcome)),
    details: unpooled(spans.details, JSON.parse).concat(unpooled(runs.details, JSON.parse)),
    start: spans.start.concat(runs.start),
    end: spans.end.concat(runs.end),
    run: spans.run.map(runItem).concat(runs.start.map((_, place) => runItem(place))), // a run's is itself
    track,
    // Only spans have these.
    name: unpooled(spans.name),
    delay: spans.delay,
    after: spans.after,
    blockedBy: spans.blockedBy,
  };
})();

const parentOf = (run) => runItem(data.runs.parent[runPlace(run)]);
const durationOf = (item) => items.end[item] - items.start[item];
const isWait = (item) => data.waits.includes(items.kind[item]);

/** A collective that lacks a rank. The clock stands still meanwhile, so it is drawn on past the end. */
function isHung(item) {
  const isUnfinished = items.kind[item] === "collective" && items.outcome[item] === "unfinished";
  return isUnfinished && "absent" in items.details[item];
}

function isTrouble(item) {
  return items.outcome[item] === "failed" || "finding" in items.details[item] || isHung(item);
}

/** The first place from `low` to `high` at which `isPast` holds. */
function bisect(low, high, isPast) {
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isPast(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
