// What the page shows now, and the ways to change that.
//
// A *spot* is a place in a timeline: { panel, row }, with an `item` or a memory row's `moment` if it is on
// one. The mouse hovers over one spot. The *cursor* is another, which keys, searches and tables move.

const view = {
  run: -1, // the one run that is shown, if any
  path: new Set(), // the critical path of what is shown
  matches: null, // the items that the search has found, while there is one
  hovered: null,
  cursor: null,
  isCursorDescribed: false,
  lastPanel: null, // the one that was pointed at or used last
};
const panels = [];

const shownPanels = () => panels.filter((panel) => !panel.node.hidden);
const panelOf = (item) => panels.find((panel) => panel.clock === items.track[item].clock);
const redrawAll = () => panels.forEach((panel) => panel.redraw());

/** Whether it belongs to the run that is shown, or to a run inside that. */
function isInView(item) {
  if (view.run < 0) return true;
  let run = items.run[item];
  while (run > view.run) run = parentOf(run); // a parent comes before its nested runs
  return run === view.run;
}

/** -1 shows all runs. The cursor stays on its item if that is still shown. */
function showRun(run) {
  const kept = view.cursor?.item;
  Object.assign(view, { run, cursor: null, path: new Set(data.runs.path[runPlace(run)] ?? data.path) });
  hideDetails();
  for (const panel of panels) panel.arrange();
  if (kept >= 0 && isInView(kept)) view.cursor = spotOf(kept);
  $("focus").hidden = run < 0;
  if (run >= 0) $("focus").textContent = `${shorten(items.title[run], 32)}, ${showTime(durationOf(run))}`;
  showTables();
  findMatches();
}

function spotOf(item) {
  const panel = panelOf(item);
  return { panel, row: panel.uncover(item), item };
}

function timesOfSpot({ panel, row, item, moment }) {
  if (item >= 0) return [items.start[item], panel.endOf(item)];
  if (moment >= 0) return [row.moments[moment].time, row.moments[moment + 1]?.time ?? panel.last];
  return [panel.from, panel.to];
}

/** As far as it is in the window. */
function boxOfSpot(spot) {
  const { panel, row, item } = spot;
  const [left, right] = timesOfSpot(spot).map((time) => panel.xAt(time));
  const whole = {
    x: left,
    y: row.top + PADDING,
    width: Math.max(1, right - left),
    height: row.height - 2 * PADDING,
  };
  const box = item >= 0 ? panel.boxOf(row, item, STANDOUT) : whole;
  const [x, end] = [box.x, box.x + box.width].map((x) => clamp(x, gutter - 10, panel.right + 10));
  return { ...box, x, width: end - x };
}

function moveCursor(spot) {
  const { panel } = spot;
  Object.assign(view, { cursor: spot, hovered: null, isCursorDescribed: true, lastPanel: panel });
  panel.panTo(...timesOfSpot(spot));
  const { y, height } = boxOfSpot(spot);
  panel.scrollTo(y + height / 2);
  describeCursor();
  redrawAll();
}

/** Zoom to these items, and put the cursor on the first. */
function goTo(...wanted) {
  if (!wanted.every(isInView)) showRun(-1);
  const spots = wanted.map(spotOf);
  const times = spots.filter(({ panel }) => panel === spots[0].panel).flatMap(timesOfSpot);
  spots[0].panel.zoomTo(Math.min(...times), Math.max(...times));
  moveCursor(spots[0]);
}

/** As `goTo`, and the keys then go on from there. */
function visit(...wanted) {
  goTo(...wanted);
  focusCursor();
}

function focusCursor() {
  view.cursor.panel.canvas.focus({ preventScroll: true });
  moveCursor(view.cursor); // again, as a timeline that loses the focus hides the details
}

/** Show the item's run alone. If it is the only one, that would hide only what belongs to no run. */
function showRunOf(item) {
  const run = items.run[item];
  if (run >= 0 && run !== view.run && data.runs.start.length > 1) showRun(run);
}

/** Fold or open the spot's row. A cursor inside a device that folds goes to its heading. */
function toggleRow({ panel, row }) {
  panel.toggle(row);
  if (view.cursor?.panel === panel && !panel.rows.includes(view.cursor.row)) view.cursor = { panel, row };
}
